"""One flash attention call for all documents and windows, and two under context parallelism.

It uses the operators behind torch's `varlen_attn`, which offers neither dropout nor sinks. They
take tokens as `[total, heads, channels]`, in segments. A segment's last query is its last key.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.compat import devices
from megatron_ext.features.gpu_kernels.attention import AttentionUpgrade
from megatron_ext.kernels.causal import Scoring
from megatron_ext.kernels.documents import attend_within_documents


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    positions: Sequence[range],
    bounds: Sequence[Sequence[int]],
) -> Tensor:
    """Takes and returns what `attend_within_documents` does."""
    is_one_piece = query.shape[2] == key.shape[2] and all(len(row) == 2 for row in bounds)
    has_window = scoring.window is not None and scoring.window < key.shape[2] - 1
    if is_one_piece and not has_window and scoring.sinks is None:
        # On Hopper, cuDNN runs this case nearly twice as fast.
        return attend_within_documents(query, key, value, scoring, positions, bounds[:1])

    rows = tuple(map(tuple, bounds)) * (len(query) // len(bounds))
    calls = _calls(tuple(positions), rows, query.device)
    channels = value.shape[3]
    width = -(-max(channels, query.shape[3]) // 8) * 8  # One for all three, and a multiple of 8.
    query, key, value = (_widen(each, width).transpose(1, 2) for each in (query, key, value))
    runs = _Runs(len(query), [len(run) for run in positions])
    output = _Flash.apply(query, key, value, scoring.sinks, scoring, runs, calls).transpose(1, 2)
    return output if width == channels else output[..., :channels]


class VarlenAttention(AttentionUpgrade):
    name = "variable-length flash attention"
    attend = staticmethod(attend)

    def suits(self, module: Any) -> bool:
        has_flash = devices.generation() >= devices.AMPERE
        return super().suits(module) and has_flash and module.config.attn_logit_softcapping is None


def _widen(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[3] == width else F.pad(tensor, (0, width - tensor.shape[3]))


def segments(runs: Sequence[range], bounds: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The numbers of queries and keys in each segment of one row. No two runs share a document.

    Segments must cover every key, so those that no query sees get a segment without queries.
    """
    covered = 0
    for run, (start, end) in itertools.product(runs, itertools.pairwise(bounds)):
        stop = min(run.stop, end)
        queries = stop - max(run.start, start)
        if queries > 0:
            if start > covered:
                yield 0, start - covered
            yield queries, stop - start
            covered = stop
    if covered < bounds[-1]:
        yield 0, bounds[-1] - covered


@functools.lru_cache(maxsize=4)  # All layers of a micro-batch share them.
def _calls(
    positions: tuple[range, ...], rows: tuple[tuple[int, ...], ...], device: torch.device
) -> list[tuple[Tensor, Tensor, int, int]]:
    """For each call: where its segments' queries and keys start, and the most of either in one.

    A context-parallel rank has an early and a late run, which see some of the same keys. So they
    take a call each.
    """
    calls = []
    for runs in filter(None, (positions[0::2], positions[1::2])):
        queries, keys = zip(*(each for row in rows for each in segments(runs, row)), strict=True)
        starts = [[0, *itertools.accumulate(lengths)] for lengths in (queries, keys)]
        query_starts, key_starts = devices.send(torch.tensor(starts, dtype=torch.int32), device)
        # Told of one query at most, the kernel would take every segment to have exactly one.
        calls.append((query_starts, key_starts, max(2, *queries), max(2, *keys)))
    return calls


@dataclass(frozen=True)
class _Runs:
    """Deals the queries' runs to the calls in turn, and collects them again."""

    batch: int
    lengths: list[int]

    def deal(self, tensor: Tensor) -> list[Tensor]:
        if len(self.lengths) == 1:
            return [tensor.flatten(0, 1)]
        runs = tensor.split(self.lengths, dim=1)
        return [torch.cat(runs[first::2], dim=1).flatten(0, 1) for first in (0, 1)]

    def collect(self, parts: Sequence[Tensor]) -> Tensor:
        parts = [part.unflatten(0, (self.batch, -1)) for part in parts]
        if len(parts) == 1:
            return parts[0]
        early, late = (parts[first].split(self.lengths[first::2], dim=1) for first in (0, 1))
        return torch.cat([run for pair in zip(early, late, strict=True) for run in pair], dim=1)


def _mask_and_scale(scoring: Scoring) -> dict[str, Any]:
    return {
        "dropout_p": scoring.dropout,
        "is_causal": scoring.window is None,
        "scale": scoring.scale,
        "window_size_left": -1 if scoring.window is None else scoring.window,
        "window_size_right": 0,
    }


class _Flash(torch.autograd.Function):
    """Takes `[batch, sequence, heads, channels]`, and keeps none of the copies that it makes."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scoring: Scoring,
        runs: _Runs,
        calls: list[Any],
    ) -> Tensor:
        keys, values = key.flatten(0, 1), value.flatten(0, 1)
        outputs, ctx.states = [], []
        for queries, call in zip(runs.deal(query), calls, strict=True):
            output, log_sum, *random_state, _ = torch.ops.aten._flash_attention_forward(
                queries, keys, values, *call, return_debug_mask=False, **_mask_and_scale(scoring)
            )
            if sinks is not None:
                # A sink only adds to the softmax's sum. Given the new sum and output, the kernel's
                # backward pass is right as it is.
                with_sink = torch.logaddexp(log_sum, sinks.float()[:, None])
                output.mul_((log_sum - with_sink).exp().T[:, :, None])
                log_sum = with_sink
            outputs.append(output)
            ctx.states.append((call, log_sum, random_state))
        output = runs.collect(outputs)
        ctx.scoring, ctx.runs = scoring, runs
        ctx.save_for_backward(query, key, value, sinks, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output = ctx.saved_tensors
        keys, values = key.flatten(0, 1), value.flatten(0, 1)
        dealt = (ctx.runs.deal(tensor) for tensor in (grad, query, output))
        results, sink_terms = [], []
        for grads, queries, outputs, state in zip(*dealt, ctx.states, strict=True):
            call, log_sum, (rng_state, unused) = state
            options = _mask_and_scale(ctx.scoring) | {"rng_state": rng_state, "unused": unused}
            results.append(
                torch.ops.aten._flash_attention_backward(
                    grads, queries, keys, values, outputs, log_sum, *call, **options
                )
            )
            if sinks is not None:
                weights = (sinks.float()[:, None] - log_sum).exp()
                sink_terms.append(weights * (grads * outputs).sum(dim=2, dtype=torch.float32).T)
        query_parts, key_terms, value_terms = zip(*results, strict=True)
        grad_key = functools.reduce(torch.add, key_terms).unflatten(0, key.shape[:2])
        grad_value = functools.reduce(torch.add, value_terms).unflatten(0, key.shape[:2])
        grad_sinks = -torch.cat(sink_terms, dim=1).sum(dim=1) if sink_terms else None
        return ctx.runs.collect(query_parts), grad_key, grad_value, grad_sinks, None, None, None
