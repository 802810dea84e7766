"""P-tuning (arXiv 2103.10385): a GPT whose input has virtual tokens, made by a small network."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from megatron_ext.models.builder import GPTBuilder, GPTConfig
from megatron_ext.models.embedding import embed
from megatron_ext.models.gpt import GPT


@dataclass(frozen=True)
class PromptSettings:
    tokens: int
    layers: int
    dropout: float


class PromptEncoder(nn.Module):
    def __init__(self, settings: PromptSettings, width: int) -> None:
        super().__init__()
        self.seeds = nn.Parameter(torch.randn(max(1, settings.tokens), width))
        dropout = settings.dropout if settings.layers > 1 else 0
        self.lstm = nn.LSTM(width, width // 2, settings.layers, dropout=dropout, bidirectional=True)
        self.mlp = nn.Sequential(
            nn.Dropout(settings.dropout),
            nn.Linear(width // 2 * 2, width),
            nn.ReLU(),
            nn.Linear(width, width),
        )

    def forward(self) -> Tensor:
        return self.mlp(self.lstm(self.seeds)[0])


class PromptedGPT(GPT):
    """Virtual token `i` has the id `-1 - i`."""

    def __init__(self, *, prompt: PromptSettings, **gpt_arguments: Any) -> None:
        super().__init__(**gpt_arguments)
        encoder = PromptEncoder(prompt, self.config.hidden_size)
        self.prompt_encoder = encoder.to(self.config.params_dtype)

    def forward(self, ids: Tensor, positions: Tensor, documents: Tensor, places: Tensor) -> Tensor:
        """For one row of several documents, the logits after each of `places`."""

        def fill_in(module: nn.Module, inputs: Any, words: Tensor) -> Tensor:
            virtual = self.prompt_encoder()[(-1 - ids).clamp(min=0)]
            return torch.where(ids[..., None] < 0, virtual, words)

        assert self.embedding is not None
        with self.embedding.word_embeddings.register_forward_hook(fill_in):
            embedded, rotary = embed(self, ids.clamp(min=0), positions)
        hidden = self.decoder(embedded, documents, rotary_pos_emb=rotary)[places]
        tied = self.share_embeddings_and_output_weights
        share, _ = self.output_layer(
            hidden, self.shared_embedding_or_output_weight() if tied else None
        )
        logits = tensor_parallel.gather_from_tensor_model_parallel_region(share, self.tp_group)
        return self._scale_logits(logits)[:, 0].float()


@dataclass(kw_only=True)
class PromptedConfig(GPTConfig):
    builder: ClassVar[str] = f"{__name__}.PromptedBuilder"

    prompt: PromptSettings

    def get_builder_cls(self) -> type[GPTBuilder]:
        return PromptedBuilder


class PromptedBuilder(GPTBuilder):
    def new_model(self, **arguments: Any) -> GPT:
        return PromptedGPT(prompt=self._model_config.prompt, **arguments)
