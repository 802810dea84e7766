"""Several texts as one row of a GPT's input. Each keeps its own positions and attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import ensure_params_ready, unwrap_model
from torch import Tensor

from megatron_ext.chat.conversations import Example
from megatron_ext.compat import devices
from megatron_ext.features.alignment.log_probs import log_probs_and_entropies
from megatron_ext.toolkit.routers import padding_for_this_stage

_MULTIPLE = 32  # Of a row's length. FP8 needs 16, and a CPU builds kernels for each new shape.


@dataclass(frozen=True)
class Packed:
    texts: Sequence[np.ndarray]
    read: Sequence[np.ndarray]
    """For each text, the positions whose outputs are wanted."""
    labels: Sequence[np.ndarray] = ()
    """For each text, the tokens that those predict."""

    @classmethod
    def answers_of(cls, examples: Sequence[Example]) -> Self:
        """Wants the output at which each token of an answer is predicted."""
        read = [np.flatnonzero(each.is_answer[1:]) for each in examples]
        pairs = list(zip(examples, read, strict=True))
        # What follows the last of those places has no say in them.
        texts = [each.tokens[: places[-1] + 1] for each, places in pairs]
        return cls(texts, read, [each.tokens[places + 1] for each, places in pairs])

    @property
    def counts(self) -> list[int]:
        return [len(places) for places in self.read]

    def log_probs(self, model: Any, vocabulary: int, temperature: float = 1.0) -> Any:
        """Those of the labels, over the first `vocabulary` tokens, and the entropies there."""
        gpt = unwrap_model(model)

        def head(hidden: Tensor) -> tuple[Tensor, Tensor]:
            is_tied = gpt.share_embeddings_and_output_weights
            weight = gpt.shared_embedding_or_output_weight() if is_tied else gpt.output_layer.weight
            ensure_params_ready([weight])  # DDP waits for a weight only in a module that is called.
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, gpt.tp_group)
            labels = _on(hidden.device, np.concatenate(self.labels))
            # Logits are linear in the hidden states, so muP's multiplier can be applied to those.
            hidden = gpt._scale_logits(hidden)
            return log_probs_and_entropies(
                hidden, weight, labels, vocabulary, temperature, gpt.tp_group
            )

        return self.through(model, head)

    def scores(self, model: Any) -> Tensor:
        """Those of a `Scorer`."""
        scorer = unwrap_model(model)
        return self.through(model, lambda hidden: scorer.score(hidden)[:, 0])

    def through(self, model: Any, head: Callable[[Tensor], Any]) -> Any:
        """`head` of the wanted hidden states. An earlier pipeline stage gives its own output."""
        gpt = unwrap_model(model)
        device = next(gpt.parameters()).device
        starts = np.cumsum([0, *map(len, self.texts)])
        wanted = [start + places for start, places in zip(starts, self.read, strict=False)]

        def process(hidden_states: Tensor, **_: Any) -> Any:
            if gpt.config.sequence_parallel:
                hidden_states = tensor_parallel.gather_from_sequence_parallel_region(
                    hidden_states, tensor_parallel_output_grad=False, group=gpt.tp_group
                )
            return head(hidden_states[_on(device, np.concatenate(wanted)), 0])

        return model(**self._inputs(gpt, device), output_processor=process)

    def _inputs(self, gpt: Any, device: torch.device) -> dict[str, Any]:
        lengths = [len(text) for text in self.texts]
        multiple = _MULTIPLE * (gpt.tp_group.size() if gpt.config.sequence_parallel else 1)
        padding = np.zeros(-sum(lengths) % multiple, np.int64)
        tokens = np.concatenate([*self.texts, padding])
        positions = np.concatenate([*map(np.arange, lengths), padding])
        inputs = {
            "input_ids": _on(device, tokens[None]),
            "position_ids": _on(device, positions[None]),
        }
        if gpt.config.num_moe_experts:
            is_padding = _on(device, np.arange(len(tokens))[None]) >= sum(lengths)
            inputs["padding_mask"] = padding_for_this_stage(gpt, is_padding)
        lengths[-1] += len(padding)  # It follows the last text, which so never sees it.
        return inputs | _borders(gpt, lengths, device)


def _borders(gpt: Any, lengths: list[int], device: torch.device) -> dict[str, Any]:
    """Our attention is told about documents by their ids, Transformer Engine's by packing."""
    if gpt.config.transformer_impl != "transformer_engine":
        ids = np.repeat(np.arange(len(lengths) + 1), [*lengths, 1])
        return {"attention_mask": torch.from_numpy(ids)[None]}
    starts = _on(device, np.cumsum([0, *lengths])).int()
    packing = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=starts,
        cu_seqlens_kv=starts,
        max_seqlen_q=max(lengths),
        max_seqlen_kv=max(lengths),
    )
    return {"attention_mask": None, "packed_seq_params": packing}


def _on(device: torch.device, integers: np.ndarray) -> Tensor:
    return devices.send(torch.from_numpy(integers.astype(np.int64)), device)
