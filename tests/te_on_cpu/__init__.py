"""GPU nodes with Transformer Engine (TE), on a CPU: `python -m tests.te_on_cpu COMMAND FLAGS`.

megatron_ext, Megatron and TE's own Python all take the branches that they take on a cluster. What
is replaced lies below them: the GPU (`gpu.py`) and TE's C++ extension (`extension.py`).
"""

import builtins
import importlib
import os
import sys
from pathlib import Path
from unittest import mock

SITE = Path(os.environ.get("TE_SITE", Path(__file__).parents[2] / ".venv/te"))
"""Where `scripts/setup.sh` puts TE's wheel. It is on no ordinary run's path."""


def install():
    """Make this process a GPU node with TE, for good. Megatron must not be imported yet."""
    from tests.te_on_cpu import gpu

    if not (SITE / "transformer_engine").is_dir():
        raise SystemExit(
            f"error: Transformer Engine's wheel is not in {SITE}. Run scripts/setup.sh."
        )
    sys.path.append(str(SITE))
    os.environ.update(
        NVTE_PROJECT_BUILDING="1",  # TE then loads no shared library.
        NVTE_MASKED_SOFTMAX_FUSION="0",
        NVTE_TORCH_COMPILE="0",
        TRITON_INTERPRET="1",  # Megatron's own kernel for MLA's RoPE then runs, slowly, in NumPy.
    )
    sys.modules["transformer_engine_torch"] = importlib.import_module(f"{__name__}.extension")
    gpu.install(
        {
            "transformer_engine.common": _load_no_extension,
            "megatron.core.fusions.fused_mla_yarn_rope_apply": _skip_autotuning,
        }
    )


def _skip_autotuning(kernels):
    """It would time each block size on the GPU."""
    for kernel in vars(kernels).values():
        if type(kernel).__name__ == "Autotuner":
            kernel.configs = kernel.configs[-1:]


def _load_no_extension(common):
    common.load_framework_extension = lambda framework: None
    # TE needs ONNX only to export, but this module imports it.
    sys.modules["transformer_engine.pytorch.onnx_extensions"] = mock.MagicMock()


def script_globals():
    """For a user's script, whose `import torch` must find the GPU too."""

    def import_(name, *arguments):
        module = builtins.__import__(name, *arguments)
        return (
            importlib.import_module("megatron.training.training").torch
            if name == "torch"
            else module
        )

    return {"__builtins__": vars(builtins) | {"__import__": import_}}
