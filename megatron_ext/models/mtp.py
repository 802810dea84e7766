"""Multi-token prediction: upstream's block, with tables of its own and finer recomputation."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.activation_policy.recompute.checkpointing import (
    CheckpointWithoutOutput,
    precision_aware_checkpoint,
)
from megatron.core.models.backends import BackendSpecProvider
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer
from megatron.core.transformer.multi_token_prediction import (
    MultiTokenPredictionBlockSubmodules,
    MultiTokenPredictionLayer,
    get_mtp_layer_spec_for_backend,
)
from torch import Tensor


@dataclass(frozen=True)
class MTPSettings:
    """Where our depths differ from upstream's."""

    own_tables: bool = False
    """Each depth has its own embedding and output layer."""
    recompute_norms: bool = False
    recompute_layer: bool = False


def mtp_spec(
    config: TransformerConfig,
    layer: ModuleSpec,
    backend: BackendSpecProvider,
    settings: MTPSettings,
    vocab_size: int,
) -> MultiTokenPredictionBlockSubmodules:
    if settings.recompute_layer:
        layer = dataclasses.replace(layer, module=RecomputedLayer)
    depth = get_mtp_layer_spec_for_backend(layer, backend, config.normalization == "RMSNorm")
    parameters = {"settings": settings, "vocab_size": vocab_size}
    depth = dataclasses.replace(depth, module=Depth, params=parameters)
    count = 1 if config.mtp_use_repeated_layer else config.mtp_num_layers
    return MultiTokenPredictionBlockSubmodules(layer_specs=[depth] * count)


class RecomputedLayer(TransformerLayer):
    """A layer that keeps only its input, and runs again in the backward pass."""

    def forward(self, hidden_states: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        run = super().forward
        if not (self.training and torch.is_grad_enabled()):
            return run(hidden_states, **inputs)
        output = precision_aware_checkpoint(
            lambda hidden: run(hidden, **inputs)[0], self.config, self.tp_group, hidden_states
        )
        return output, None


class Depth(MultiTokenPredictionLayer):
    """One depth of MTP: it predicts one token further ahead than the depth before it."""

    def __init__(self, *, settings: MTPSettings, vocab_size: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.settings = settings
        if settings.own_tables:
            self.embedding = LanguageModelEmbedding(
                self.config,
                vocab_size,
                max_sequence_length=0,
                position_embedding_type="none",
                tp_group=self.tp_group,
                pg_collection=arguments["pg_collection"],
            )
            self.embedding.word_embeddings.weight.is_embedding_or_output_parameter = True

    def forward(self, *, embedding: Any, **inputs: Any) -> Any:
        own = self.settings.own_tables
        return super().forward(embedding=self.embedding if own else embedding, **inputs)

    def _concat_embeddings(self, hidden_states: Tensor, decoder_input: Tensor) -> Tensor:
        if not (self.settings.recompute_norms and self.training and torch.is_grad_enabled()):
            return super()._concat_embeddings(hidden_states, decoder_input)
        # What the projection keeps for its backward pass is the two norms' outputs, joined.
        checkpoint = CheckpointWithoutOutput()
        joined = checkpoint.checkpoint(
            lambda tokens, hidden: torch.cat([self.enorm(tokens), self.hnorm(hidden)], dim=-1),
            decoder_input,
            hidden_states,
        )
        share, _ = self.eh_proj(joined)
        checkpoint.discard_output_and_register_recompute(share)
        whole = tensor_parallel.gather_from_tensor_model_parallel_region(share, self.tp_group)
        if self.sequence_parallel:
            return tensor_parallel.scatter_to_sequence_parallel_region(whole, self.tp_group)
        return whole
