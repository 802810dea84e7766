"""Mamba 2's recurrence in plain torch: attention within a chunk, and a state between chunks.

state[t] = exp(step[t] * rate) * state[t - 1] + step[t] * input[t] x write[t]
output[t] = state[t] @ read[t]
"""

import torch
from torch import Tensor

_CHUNK = 64


def state_space_scan(
    inputs: Tensor,
    steps: Tensor,
    rates: Tensor,
    writes: Tensor,
    reads: Tensor,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The outputs, shaped as the inputs, and the last state. Both are in fp32.

    `inputs` is `[batch, sequence, heads, channels]`, and `steps` lacks the channels. `writes` and
    `reads` are `[batch, sequence, groups, state size]`. Each head has a negative rate.
    """
    batch, _, heads, channels = inputs.shape
    if state is None:
        state = steps.new_zeros(batch, heads, channels, writes.shape[3])
    sequences = (inputs * steps[..., None], steps * rates, writes.float(), reads.float())
    outputs = []
    for chunk in zip(*(each.split(_CHUNK, dim=1) for each in sequences), strict=True):
        output, state = _scan_chunk(*(each.transpose(1, 2) for each in chunk), state=state.float())
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), state


def _scan_chunk(*chunk: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Here the heads come before the sequence."""
    inputs, log_decays, writes, reads = chunk
    shared_by = inputs.shape[1] // writes.shape[1]
    since_start = log_decays.cumsum(dim=2)[..., None]
    between = since_start - since_start.mT
    is_later = torch.ones_like(between[0, 0], dtype=torch.bool).triu(1)
    decays = between.masked_fill(is_later, -torch.inf).exp()
    scores = (reads @ writes.mT).repeat_interleave(shared_by, dim=1)
    writes, reads = (each.repeat_interleave(shared_by, dim=1) for each in (writes, reads))
    output = (scores * decays) @ inputs + since_start.exp() * (reads @ state.mT)
    until_end = decays[:, :, -1:]
    return output, state * since_start[:, :, -1:].exp() + (inputs.mT * until_end) @ writes
