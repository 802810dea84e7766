"""A trained model, as evaluation and generation see it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.inference.decode_layer import linear

if TYPE_CHECKING:
    from megatron_ext.features.retro.retriever import Retriever


@dataclass
class LanguageModel:
    gpt: GPTModel
    tokenizer: Tokenizer
    vocabulary: int
    """The embedding's rows, without those that only pad it."""
    max_length: int
    """The positions that the model has."""
    trained_length: int
    chat_template: str | None = None
    """The file that it was fine-tuned with."""
    retriever: "Retriever | None" = None

    @property
    def device(self) -> torch.device:
        return self.gpt.embedding.word_embeddings.weight.device

    def describe_limit(self) -> str:
        is_learned = self.gpt.position_embedding_type == "learned_absolute"
        way_out = "" if is_learned else " --max-position-embeddings allows more."
        return f"the model's {self.max_length} positions.{way_out}"

    def encode(self, text: str, place: str) -> list[int]:
        """`place` says where the text is from, should it be unfit."""
        if self.tokenizer.reads_text:
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise UsageError(f"{place} is not valid Unicode.") from error
            return list(self.tokenizer.tokenize(text))
        words = text.split()
        if not all(word.isdecimal() and int(word) < self.tokenizer.vocab_size for word in words):
            raise UsageError(
                f"{place}: this model has a {self.tokenizer.kind}, so its text is ids below "
                f"{self.tokenizer.vocab_size}, such as 1 2 3. --tokenizer-type names a real one."
            )
        return [int(word) for word in words]

    def hidden(
        self, tokens: Tensor, positions: Tensor | None = None, before: Tensor | None = None
    ) -> Tensor:
        """`[sequence, batch, hidden size]` for `[batch, sequence]` tokens, without MTP's depths.

        `before` is the tokens that a cache holds.
        """
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=self.device).expand_as(tokens)
        embedded, rotary, *_ = self.gpt._preprocess(tokens.to(self.device), positions)
        context = None
        if self.retriever:
            if before is not None:  # Chunks that were whole already have had their neighbours.
                whole = before.shape[1] - before.shape[1] % self.gpt.config.retro_chunk_length
                tokens = torch.cat([before[:, whole:], tokens], dim=1)
            context = self.gpt.embed_neighbors(self.retriever(tokens.to(self.device)))
        return self.gpt.decoder(embedded, None, context=context, rotary_pos_emb=rotary)

    def project(self, hidden: Tensor, head: Any = None) -> Tensor:
        """The fp32 logits of the whole vocabulary, from the main head or another."""
        gpt = self.gpt
        tied = head is None and gpt.share_embeddings_and_output_weights
        weight = (
            gpt.shared_embedding_or_output_weight() if tied else (head or gpt.output_layer).weight
        )
        share = gpt._scale_logits(linear(hidden, weight))
        logits = tensor_parallel.gather_from_tensor_model_parallel_region(share, gpt.tp_group)
        return logits[..., : self.vocabulary].float()

    @torch.no_grad()
    def logits(self, tokens: Tensor) -> Tensor:
        """`[batch, sequence, vocabulary]`."""
        return self.project(self.hidden(tokens)).transpose(0, 1)
