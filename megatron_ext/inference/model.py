"""A trained model, as evaluation and generation see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.utils import unwrap_model
from torch import Tensor

from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.inference.decoding.cache import has_cache
from megatron_ext.inference.decoding.products import Linear, linear
from megatron_ext.inference.decoding.states import CachedRecurrent
from megatron_ext.job.start import Job
from megatron_ext.models.embedding import embed
from megatron_ext.models.recurrent import Recurrent

NOT_FINITE = (
    "the model's outputs are not finite. If its run diverged, choose an earlier step with "
    "--ckpt-step. If --fp16 overflows, use --bf16 or neither."
)
_LOGITS_AT_ONCE = 2**24
_LARGEST_LOGIT = 1e30  # Beyond this, a low temperature overflows fp32.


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
    turn_ends: list[int] = field(default_factory=list)
    """Tokens that end its answers, beside those that end any text."""
    retriever: Callable[[Tensor, Tensor | None], Tensor | None] | None = None
    """From the `tokens` and `before` of `hidden`, what cross-attention reads."""
    stand_ins: dict[type, type] = field(default_factory=dict)
    """For a feature's modules: the class that takes each one's place while decoding."""
    is_custom: bool = False
    """Whether only its own `forward` knows what it computes. `hidden` then gives the logits."""
    checks_logits: bool = False
    """Whether logits that are not finite are an error. In a job, the run decides what follows."""
    job: Job | None = None

    @classmethod
    def in_job(cls, job: Job, chunks: list[Any]) -> Self:
        """The model that a job trains, or a frozen one beside it. Every rank must then use it."""
        args = job.command.args
        gpt = unwrap_model(chunks[0])
        config = gpt.config
        is_split = config.pipeline_model_parallel_size > 1 or config.context_parallel_size > 1
        if is_split or config.sequence_parallel:
            raise UsageError(
                "generating does not support pipeline, context or sequence parallelism."
            )
        tokenizer = job.inputs.tokenizer
        vocabulary = min(tokenizer.vocab_size + args.extra_vocab_size, gpt.vocab_size)
        positions = args.max_position_embeddings
        return cls(gpt, tokenizer, vocabulary, positions, args.seq_length, job=job)

    @property
    def has_cache(self) -> bool:
        """Without one, each new token costs a pass over the whole text."""
        layers = [] if self.is_custom else self.gpt.decoder.layers
        return bool(layers) and all(map(has_cache, layers))

    @property
    def is_recurrent(self) -> bool:
        """Such a model's cache cannot go back to an earlier token."""
        return any(isinstance(each, Recurrent | CachedRecurrent) for each in self.gpt.modules())

    @property
    def device(self) -> torch.device:
        return next(self.gpt.parameters()).device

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

    def encode_bare(self, text: str, place: str) -> list[int]:
        """Without the special tokens that the tokenizer puts around every text."""
        tokens = self.encode(text, place)
        return self.tokenizer.tokenize_bare(text) if self.tokenizer.reads_text else tokens

    def encode_start(self, text: str, place: str) -> list[int]:
        """A text that is to go on. An empty one is the start of a document."""
        tokens = self.encode(text, place)
        if tokens and self.tokenizer.appends_eod():
            tokens.pop()
        if not tokens and self.tokenizer.eod is not None:
            return [self.tokenizer.eod]  # A document starts after the end of another.
        return tokens

    def hidden(
        self, tokens: Tensor, positions: Tensor | None = None, before: Tensor | None = None
    ) -> Tensor:
        """`[sequence, batch, hidden size]` for `[batch, sequence]` tokens, without MTP's depths.

        `before` is the tokens that a cache holds.
        """
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=self.device).expand_as(tokens)
        if self.is_custom:
            logits = self.gpt(tokens.to(self.device), positions, None, runtime_gather_output=True)
            return logits.transpose(0, 1)
        embedded, rotary = self.embed(tokens.to(self.device), positions)
        retrieved = {"context": self.retriever(tokens, before)} if self.retriever else {}
        return self.gpt.decoder(embedded, None, rotary_pos_emb=rotary, **retrieved)

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Any]:
        return embed(self.gpt, tokens, positions)

    def project(self, hidden: Tensor, head: Any = None, multiply: Linear = linear) -> Tensor:
        """The fp32 logits of the whole vocabulary, from the main head or another."""
        gpt = self.gpt
        if self.is_custom:
            return self._checked(hidden[..., : self.vocabulary].float())
        if head is None and gpt.share_embeddings_and_output_weights:
            weight = gpt.shared_embedding_or_output_weight()
        else:
            weight = (head or gpt.output_layer).weight
        share = gpt._scale_logits(multiply(hidden, weight, None))
        logits = tensor_parallel.gather_from_tensor_model_parallel_region(share, gpt.tp_group)
        return self._checked(logits[..., : self.vocabulary].float())

    def pieces(self, tokens: int) -> list[slice]:
        """Those to `project` at once: the logits of a whole batch can be larger than the model."""
        size = max(1, _LOGITS_AT_ONCE // self.vocabulary)
        return [slice(first, first + size) for first in range(0, tokens, size)]

    def next_token_logits(self, hidden: Tensor, multiply: Linear, head: Any = None) -> Tensor:
        """Those of the tokenizer's tokens, for ranks that decode the same rows together."""
        return self.agreed_logits(hidden, multiply, head)[..., : self.tokenizer.vocab_size]

    def agreed_logits(self, hidden: Tensor, multiply: Linear, head: Any = None) -> Tensor:
        if self.gpt.config.expert_model_parallel_size > 1:
            # Each GPU sums its experts' outputs in another order, which could decide a near tie.
            group = parallel_state.get_expert_tensor_and_model_parallel_group()
            hidden = hidden.contiguous()
            torch.distributed.broadcast(hidden, group=group, group_src=0)
        return self.project(hidden, head, multiply)

    def _checked(self, logits: Tensor) -> Tensor:
        # A NaN fails the comparison too.
        if self.checks_logits and not (logits.amax(dim=-1).abs() < _LARGEST_LOGIT).all():
            raise UsageError(NOT_FINITE)
        return logits

    @torch.no_grad()
    def logits(self, tokens: Tensor) -> Tensor:
        """`[batch, sequence, vocabulary]`."""
        return self.project(self.hidden(tokens)).transpose(0, 1)
