"""SmoothQuant (arXiv 2211.10438): move the activations' outliers into the weights.

An input channel is divided by a factor where it is made, and the weights that read it are
multiplied by the same factor. The layer computes what it did. The paper does this after norms. It
is just as exact after the values' linear and after the ungated half of a gated MLP.
"""

from argparse import Namespace
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_SMALLEST = 1e-5
# The linears that read each norm, as far as a layer has them.
_READERS = {
    "input_layernorm": """
        self_attention.linear_qkv self_attention.linear_q_proj self_attention.linear_q_down_proj
        self_attention.linear_kv_down_proj
    """,
    "pre_mlp_layernorm": "mlp.linear_fc1",  # Not before experts: the router stays as it is.
    "self_attention.q_layernorm": "self_attention.linear_q_up_proj",
    "self_attention.kv_layernorm": "self_attention.linear_kv_up_proj",
}


@dataclass(frozen=True)
class _Channels:
    """The input of some linears, and the module that makes it."""

    maker: str
    rows: Tensor
    """For each channel, the maker's row. Heads that share values share rows."""
    readers: list[str]


def smooth(
    model: Namespace,
    prefix: str,
    weights: dict[str, Tensor],
    ranges: dict[str, Tensor],
    wanted: Collection[str],
    alpha: float,
    dtype: torch.dtype,
) -> None:
    """Replace one layer's `weights` and `ranges`, for the inputs of the `wanted` linears."""
    for channels in _channels(model, prefix, weights):
        if not all(reader in wanted for reader in channels.readers):
            continue
        factors = _factors(channels, weights, ranges, alpha)
        made = weights[f"{channels.maker}.weight"]
        if made.dim() == 1:  # A norm is stored in `dtype`, so the factors must be exact in it.
            gains = (made / factors).to(dtype).float()
            factors = torch.where((gains != 0) & gains.isfinite(), made / gains, 1.0)
            weights[f"{channels.maker}.weight"] = (made / factors).to(dtype).float()
        else:
            weights[f"{channels.maker}.weight"] = made / factors[:, None]
        if (bias := f"{channels.maker}.bias") in weights:
            weights[bias] = weights[bias] / factors
        for reader in channels.readers:
            weights[f"{reader}.weight"] = weights[f"{reader}.weight"] * factors[channels.rows]
            ranges[reader] = ranges[reader] / factors[channels.rows]


def _factors(
    channels: _Channels, weights: dict[str, Tensor], ranges: dict[str, Tensor], alpha: float
) -> Tensor:
    """One for each of the maker's rows. It is 1 for a row that is not read, or was never seen."""
    zeros = torch.zeros(len(weights[f"{channels.maker}.weight"]))
    columns = [weights[f"{reader}.weight"].abs().amax(dim=0) for reader in channels.readers]
    of_weights = zeros.scatter_reduce(0, channels.rows, torch.stack(columns).amax(dim=0), "amax")
    of_inputs = zeros.scatter_reduce(0, channels.rows, ranges[channels.readers[0]], "amax")
    factors = of_inputs**alpha / of_weights.clamp(min=_SMALLEST) ** (1 - alpha)
    return torch.where(of_inputs > 0, factors.clamp(min=_SMALLEST), 1.0)


def _channels(model: Namespace, prefix: str, weights: dict[str, Tensor]) -> Iterator[_Channels]:
    """Those that linears make come first, since they change what the norms' readers weigh."""
    for key in list(weights):
        if key.endswith(".linear_fc2.weight") and model.swiglu:
            mlp = key.removesuffix(".linear_fc2.weight")
            width = weights[key].shape[1]
            rows = width + torch.arange(width)  # The gate comes first.
            yield _Channels(f"{mlp}.linear_fc1", rows, [f"{mlp}.linear_fc2"])
    maker, rows = _values(model)
    attention = f"{prefix}self_attention"
    yield _Channels(f"{attention}.{maker}", rows, [f"{attention}.linear_proj"])
    for norm, names in _READERS.items():
        readers = [prefix + name for name in names.split() if f"{prefix}{name}.weight" in weights]
        if readers:
            rows = torch.arange(len(weights[f"{prefix}{norm}.weight"]))
            yield _Channels(prefix + norm, rows, readers)


def _values(model: Namespace) -> tuple[str, Tensor]:
    """The linear that makes the values, and its row for each channel of the attention's output."""
    heads = model.num_attention_heads
    if model.multi_latent_attention:  # Each head is a key and a value.
        rows = torch.arange(heads * (model.qk_head_dim + model.v_head_dim)).view(heads, -1)
        return "linear_kv_up_proj", rows[:, model.qk_head_dim :].flatten()
    groups = model.num_query_groups  # Each group is its queries, a key and a value.
    rows = torch.arange((heads + 2 * groups) * model.kv_channels).view(
        groups, -1, model.kv_channels
    )
    return "linear_qkv", rows[:, -1].repeat_interleave(heads // groups, dim=0).flatten()
