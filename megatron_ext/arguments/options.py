"""Our own options. Each field is one flag, and its docstring is that flag's help."""

from argparse import Namespace
from dataclasses import dataclass, fields
from typing import Any, Literal, Self


class Options:
    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        declared: Any = cls
        return cls(**{field.name: getattr(args, field.name) for field in fields(declared)})


@dataclass
class LaunchOptions(Options):
    """Where the run happens, and how its processes find each other."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one. cpu runs a GPU command here, and lists what it swapped."""

    rank: int | None = None
    """This process's rank among all processes. By default, the launcher's."""

    world_size: int | None = None
    """The number of processes on all nodes together. By default, the launcher's."""

    dist_url: str = "env://"
    """Where the ranks meet: tcp://HOST:PORT, file:///PATH, or env:// for MASTER_ADDR and
    MASTER_PORT."""

    verbose: bool = False
    """Show Megatron's dump of all arguments, its start-up messages and its library warnings."""


@dataclass
class KernelOptions(Options):
    """How the kernels run."""

    compile: bool = True
    """Do not use torch.compile. The first step starts sooner, and every step is slower."""


OPTION_GROUPS: dict[str, type[Options]] = {"launch": LaunchOptions, "kernels": KernelOptions}

# Upstream's flags that get more choices: the choices, and what they add to the help.
EXTRA_CHOICES = {
    "normalization": (
        ("LightopRMSNorm",),
        "LightopRMSNorm is RMSNorm on the lightop library where that is installed.",
    ),
    "transformer_impl": (
        ("torch",),
        "torch is tuned PyTorch kernels, and the default without Transformer Engine.",
    ),
}
