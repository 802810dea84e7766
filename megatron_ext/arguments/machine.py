"""What the machine that runs a command has."""

import importlib.util
from dataclasses import dataclass

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE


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
