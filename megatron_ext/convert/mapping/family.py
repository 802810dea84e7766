"""What describes a model family: the rules of its config, and the names of its modules."""

from dataclasses import dataclass

from megatron_ext.convert.mapping.packing import Packing
from megatron_ext.convert.mapping.rules import Rule


@dataclass(frozen=True)
class Family:
    model_type: str
    """The family's name in config.json."""
    architecture: str
    """Its class in transformers."""
    rules: tuple[Rule, ...]
    base: str
    """The prefix of all modules but the head. A model that was saved without its head lacks it."""
    layers: str
    """The name of the list of layers."""
    outer: dict[str, str]
    """For each of Megatron's modules outside the layers, its name in transformers."""
    inner: dict[str, str]
    """For each of Megatron's modules within a layer, its name in transformers.

    Several names are the parts of one fused linear, and {} stands for an expert's number.
    """
    transposed: bool = False
    """Whether its linears are `Conv1D`s, which store their weights transposed."""
    packings: tuple[Packing, ...] = ()
    left_out: str = ""
    """The prefix of tensors that transformers does not load either."""
