"""What the machine that runs a command has."""

import ctypes.util
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE


def find_roctracer() -> str | None:
    roots = [*filter(None, [os.environ.get("ROCM_PATH")]), "/opt/dtk", "/opt/rocm"]
    folders = [Path(root, folder) for root in roots for folder in ("roctracer/lib", "lib")]
    found = (path for folder in folders for path in sorted(folder.glob("libroctracer64.so*")))
    return next(map(str, found), None) or ctypes.util.find_library("roctracer64")


@dataclass(frozen=True)
class Machine:
    gpus: int
    transformer_engine: bool
    assumed: bool = False
    """A cluster that is taken on trust: it has every library that a command asks for."""

    @classmethod
    def detect(cls) -> "Machine":
        # device_count leaves the driver alone, so CUDA's variables can still be set.
        return cls(gpus=torch.cuda.device_count(), transformer_engine=HAVE_TE)

    @classmethod
    def cluster(cls) -> "Machine":
        return cls(gpus=8, transformer_engine=True, assumed=True)

    def has(self, module: str) -> bool:
        try:
            return self.assumed or importlib.util.find_spec(module) is not None
        except ValueError:  # Already imported, without a spec.
            return True
