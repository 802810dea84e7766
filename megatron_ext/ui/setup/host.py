"""The machine that the page runs on, as far as a run that starts here depends on it."""

import os
from dataclasses import dataclass

import torch

from megatron_ext.compat import devices
from megatron_ext.launch.machine import Machine

_GB = 2**30


@dataclass(frozen=True)
class Host:
    gpus: int
    has_transformer_engine: bool
    gpu_memory_gb: float
    cores: int
    memory_gb: float
    has_bf16: bool = False
    unusable_gpus: str | None = None
    """Why torch cannot run on the GPUs that are there."""

    @classmethod
    def detect(cls) -> "Host":
        machine = Machine.detect()
        gpu_memory = torch.cuda.get_device_properties(0).total_memory if machine.gpus else 0
        return cls(
            gpus=machine.gpus,
            has_transformer_engine=machine.transformer_engine,
            gpu_memory_gb=gpu_memory / _GB,
            cores=os.cpu_count() or 1,
            memory_gb=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / _GB,
            has_bf16=bool(machine.gpus) and devices.generation() >= devices.AMPERE,
            unusable_gpus=machine.unusable_gpus,
        )

    def most_processes(self, on_cpu: bool) -> int:
        return max(2, self.cores) if on_cpu else self.gpus

    def memory_of_each(self, processes: int, on_cpu: bool) -> float:
        return self.memory_gb / processes if on_cpu else self.gpu_memory_gb

    def as_machine(self) -> Machine:
        """Its other libraries are taken on trust: the checker never starts CUDA."""
        return Machine(self.gpus, self.has_transformer_engine, assumed=True)
