"""Shares a job's kinds of parallelism among toys that each fit into a few processes."""

import math
from argparse import Namespace
from dataclasses import dataclass, replace

from megatron_ext.arguments.lengths import data_parallel_size

# The dest of each kind's size. Data parallelism has none: it is what the others leave.
SIZE_DESTS = {
    "tensor": "tensor_model_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "expert": "expert_model_parallel_size",
    "expert tensor": "expert_tensor_parallel_size",
    "context": "context_parallel_size",
}


@dataclass(frozen=True)
class Layout:
    kinds: tuple[str, ...] = ()
    """Each has size 2."""
    copies_experts: bool = False
    """Whether data parallelism also copies each expert, as it does in the real job."""
    pairs_tensor_kinds: bool = False
    """Whether experts may be split only where the other layers are."""

    def size(self, kind: str) -> int:
        return 2 if kind in self.kinds else 1

    def adding(self, kind: str) -> "Layout":
        needed = ["tensor"] if kind == "expert tensor" and self.pairs_tensor_kinds else []
        return replace(self, kinds=tuple(dict.fromkeys([*self.kinds, *needed, kind])))

    @property
    def processes(self) -> int:
        dense = self.size("tensor") * self.size("context") * self.size("data")
        experts = self.size("expert") * self.size("expert tensor")
        if self.copies_experts:
            experts *= self.size("data")
        return self.size("pipeline") * math.lcm(dense, experts)

    @property
    def replicas(self) -> int:
        return (
            self.processes // self.size("pipeline") // self.size("tensor") // self.size("context")
        )


def kinds_of(args: Namespace) -> list[str]:
    """Those that a validated command uses."""
    kinds = [kind for kind, dest in SIZE_DESTS.items() if getattr(args, dest) > 1]
    if not args.num_experts and "expert tensor" in kinds:
        kinds.remove("expert tensor")
    if data_parallel_size(args) > 1:
        kinds.append("data")
    return kinds


def choose_layouts(args: Namespace, most: int) -> list[Layout]:
    """Together they have each kind, unless one process is the `most`."""
    kinds = kinds_of(args)
    expert_ranks = args.expert_model_parallel_size * args.expert_tensor_parallel_size
    stage = args.world_size // args.pipeline_model_parallel_size
    # The torch format names its files by the tensor-parallel rank, for experts' shards too.
    pairs = args.ckpt_format == "torch" and "tensor" in kinds
    copies_experts = bool(args.num_experts) and stage > expert_ranks
    alone = Layout(copies_experts=copies_experts, pairs_tensor_kinds=pairs)
    left = [kind for kind in kinds if alone.adding(kind).processes <= most]
    layouts = []
    while left:
        layout = alone
        for kind in left:
            if layout.adding(kind).processes <= most:
                layout = layout.adding(kind)
        for kind in kinds:  # Those of earlier toys come along where they take no further process.
            if kind not in layout.kinds and layout.adding(kind).processes == layout.processes:
                layout = layout.adding(kind)
        layouts.append(layout)
        left = [kind for kind in left if kind not in layout.kinds]
    return layouts or [alone]
