"""A plan, for people to read."""

import itertools
from collections.abc import Iterator
from typing import Any

from megatron_ext.preflight.planning.plan import GB, USABLE_SHARE

_COLUMNS = ("weights", "gradients", "optimizer", "activations", "total")
_CHECKED = (
    "Checked against measurement: the parameters, and the memory of the torch kernels on a CPU.\n"
    "Not checked: any memory on a GPU, and step times."
)


def plan_lines(plan: dict[str, Any]) -> Iterator[str]:
    kinds = {"active": "active for each token", "trained": "trained"}
    kinds |= {"padding": "in the vocabulary's padding", "mtp": "in MTP"}
    counts = ((plan[f"{kind}_parameters"], words) for kind, words in kinds.items())
    parts = [f"{n:,} {words}" for n, words in counts if n not in (0, plan["parameters"])]
    yield f"parameters  {'; '.join([f'{plan["parameters"]:,}', *parts])}"
    yield f"FLOPs       {plan['flops_per_step']:.3e} a step, {plan['flops_per_token']:.3e} a token"
    scale, unit = (GB, "GB") if plan["memory"]["torch"]["peak"] > GB else (2**20, "MB")
    limit = f"{plan['usable_bytes'] / GB:.1f} GB, which is {USABLE_SHARE:.0%} of a GPU"
    for kernels, memory in plan["memory"].items():
        yield f"\n{kernels} kernels: {'fits' if memory['fits'] else 'DOES NOT FIT'} in {limit}"
        yield "".join(f"{title:>13}" for title in (f"{unit}, stage", "layers", *_COLUMNS))
        for stage, same in itertools.groupby(enumerate(memory["stages"]), key=lambda pair: pair[1]):
            ranks = [rank for rank, _ in same]
            name = f"{ranks[0]}-{ranks[-1]}" if len(ranks) > 1 else str(ranks[0])
            sizes = (f"{stage[column] / scale:.2f}" for column in _COLUMNS)
            yield "".join(f"{cell:>13}" for cell in (name, stage["layers"], *sizes))
    if plan["upstream_bytes"]:
        yield f"\nMegatron's own formula gives {plan['upstream_bytes'] / scale:.2f} {unit}."
    if "layouts" in plan:
        yield f"\nThe fastest that fit with {plan['kernels']} kernels, by the cost model:"
        yield from ["  none. Try --use-distributed-optimizer, or more GPUs."] * (
            not plan["layouts"]
        )
    for layout in plan.get("layouts", []):
        without = f", and without {' '.join(layout['remove'])}" if layout["remove"] else ""
        figures = f"{layout['seconds_per_step']:.3g} s, {layout['peak'] / scale:.1f} {unit}"
        yield f"  {figures}: {layout['flags']}{without}"
    yield f"\n{_CHECKED}"
