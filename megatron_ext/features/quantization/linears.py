"""The linears of a layer, in four kinds, and a way to see or change what goes into them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

KINDS = ("qkv", "out", "fc1", "fc2")

InputHook = Callable[[Tensor, Tensor | None], Tensor | None]
"""It gets a linear's input and the router's weights that are in it, and may return another input.

Megatron weighs an expert's tokens before fc2. Other programs weigh its output, so their fc2 sees
the input without these `[tokens, 1]` weights. For all other linears, they are `None`.
"""

_LINEAR = re.compile(r"(?:self_attention|mlp[\w.]*)\.linear_(\w+)")
_OWN_EXPERT = re.compile(r"local_experts\.(\d+)")
_TINY = 1e-30


def kind_of(name: str) -> str | None:
    """Of a module, by its name within a layer. Latent attention's projections all count as qkv."""
    match = _LINEAR.fullmatch(name)
    return match and {"proj": "out", "fc1": "fc1", "fc2": "fc2"}.get(match[1], "qkv")


def stored_name(layer: Any, name: str) -> str:
    """As `convert.keys` has it, with the layer's and the expert's numbers in the whole model."""
    name = _OWN_EXPERT.sub(lambda match: str(layer.mlp.local_expert_indices[int(match[1])]), name)
    return f"decoder.layers.{layer.layer_number - 1}.{name}"


@dataclass(frozen=True)
class Linear:
    name: str
    kind: str
    module: Any
    owner: Any

    def hook_input(self, hook: InputHook) -> list[RemovableHandle]:
        routed: list[Tensor] = []

        def note_weights(_: Any, inputs: tuple[Any, ...]) -> None:
            routed[:] = [inputs[-1][:, None]]

        def run(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
            changed = hook(inputs[0], routed.pop() if routed else None)
            return None if changed is None else (changed, *inputs[1:])

        handles = [self.module.register_forward_pre_hook(run)]
        is_weighed = self.kind == "fc2" and ".experts." in self.name
        if is_weighed and not self.module.config.moe_apply_probs_on_input:
            handles.append(self.owner.register_forward_pre_hook(note_weights))
        return handles


def linears_of(layer: Any) -> Iterator[Linear]:
    for name, module in layer.named_modules():
        if kind := kind_of(name):
            owner = layer.get_submodule(name.rpartition(".")[0])
            yield Linear(stored_name(layer, name), kind, module, owner)


def unweighted(hidden: Tensor, routed: Tensor | None) -> Tensor:
    return hidden if routed is None else (hidden / routed.clamp(min=_TINY)).to(hidden.dtype)
