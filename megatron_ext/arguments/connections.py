"""`CUDA_DEVICE_MAX_CONNECTIONS`, which the driver reads once, as it starts.

Before Blackwell, tensor parallelism overlaps its collectives with products only if that is 1.
Importing Megatron starts the driver, and the parser needs Megatron. So this module reads the few
flags that matter by itself, and imports nothing of Megatron's.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from megatron_ext.arguments.settings import split_words
from megatron_ext.arguments.yaml.files import Value, read_layers
from megatron_ext.arguments.yaml.interpolation import Interpolator, escape
from megatron_ext.compat import devices
from megatron_ext.errors import UsageError

VARIABLE = "CUDA_DEVICE_MAX_CONNECTIONS"

_SIZES = ("tensor_model_parallel_size", "context_parallel_size")
_NEED_MANY_STREAMS = ("use_megatron_fsdp", "use_torch_fsdp2", "overlap_moe_expert_parallel_comm")


def upstream_wants_one(values: Mapping[str, Any]) -> bool:
    """`values` are a command's, by dest."""
    splits_layers = any((values.get(dest) or 1) > 1 for dest in _SIZES)
    return splits_layers and not any(values.get(dest) for dest in _NEED_MANY_STREAMS)


def gains_from_one(values: Mapping[str, Any]) -> bool:
    # Symmetric memory overlaps on two streams, which one connection would put in a row.
    return upstream_wants_one(values) and values.get("parallel_linear_impl") != "overlap"


def set_before_cuda_starts(argv: Sequence[str]) -> None:
    """A value that the user has exported stays."""
    if VARIABLE in os.environ or not devices.gpu_count():
        return
    is_blackwell = (devices.generation_before_start() or 0) >= devices.BLACKWELL
    if not is_blackwell and gains_from_one(_skim(argv)):
        os.environ[VARIABLE] = "1"


def _skim(argv: Sequence[str]) -> dict[str, Any]:
    """The values that matter here. Mistakes are left for the parser to report."""
    written = _written_values(argv)
    interpolator = Interpolator(written, lambda name: _slot(name.lstrip(".").split(".")))
    values: dict[str, Any] = {}
    for dest in written.keys() & {*_SIZES, *_NEED_MANY_STREAMS, "parallel_linear_impl"}:
        with suppress(UsageError, KeyError, ValueError):
            text = str(interpolator.resolve(dest)).lower()
            if dest in _SIZES:
                values[dest] = float(text)
            elif dest in _NEED_MANY_STREAMS:
                values[dest] = text in ("true", "yes", "on", "1")
            else:
                values[dest] = text
    return values


def _written_values(argv: Sequence[str]) -> dict[str, Value]:
    in_files: dict[str, Value] = {}
    typed: dict[str, Value] = {}
    for setting in split_words(argv):
        slot, value = _slot([setting.flag]), " ".join(setting.values)
        typed[slot] = escape(value) or "true"
        is_pipe = os.path.exists(value) and not os.path.isfile(value)  # It can be read only once.
        if slot in ("config", "yaml_cfg") and not is_pipe:
            with suppress(UsageError):
                for layer in read_layers(value):
                    in_files |= {_slot(entry.path): entry.value for entry in layer}
    return in_files | typed


def _slot(path: Sequence[str]) -> str:
    return ".".join(path) if path[0] == "vars" else path[-1].lstrip("-").replace("-", "_")
