"""What the machine that runs a command has."""

import importlib.util
import os
import platform
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from megatron.core.extensions.transformer_engine import HAVE_TE

from megatron_ext.compat import devices

_OLDEST_FOR_TRITON = 7


@dataclass(frozen=True)
class Machine:
    gpus: int
    transformer_engine: bool
    assumed: bool = False
    """A cluster that is taken on trust: it has every library that a command asks for."""
    unusable_gpus: str | None = None
    """Why torch cannot run on the GPUs that are there. Those do not count in `gpus`."""

    @classmethod
    def detect(cls) -> "Machine":
        listed = devices.gpu_count()
        reason = devices.unusable_reason() if listed else None
        return cls(gpus=0 if reason else listed, transformer_engine=HAVE_TE, unusable_gpus=reason)

    @classmethod
    def cluster(cls) -> "Machine":
        return cls(gpus=8, transformer_engine=True, assumed=True)

    def has(self, module: str) -> bool:
        try:
            return self.assumed or importlib.util.find_spec(module) is not None
        except ValueError:  # Already imported, without a spec.
            return True

    def missing_compiler(self, device: str) -> str | None:
        """What `torch.compile` lacks here, if anything. On a GPU, Triton's kernels lack it too."""
        if self.assumed:
            return None
        if devices.is_cuda(device):
            if not self.has("triton") or devices.generation() < _OLDEST_FOR_TRITON:
                return "Triton for this GPU"
            compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
            if not any(map(shutil.which, compilers)):
                return "C compiler"
        else:
            default = "clang++" if platform.system() == "Darwin" else "g++"
            if not shutil.which(os.environ.get("CXX", default)):
                return "C++ compiler"
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "Python.h"
        return None

    def lacks_triton(self, device: str) -> bool:
        """Whether this is a GPU on which Triton's kernels cannot be built."""
        return devices.is_cuda(device) and self.missing_compiler(device) is not None
