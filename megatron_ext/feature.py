"""The interface between the core and the features above it. The core names none of them.

A run has one `Task`, which gives it data and a forward step, and any number of add-ons. Each
command gets its own instance of every feature, so a feature keeps what it has read on `self`.
Hooks are called in the registry's order, on the features that are on. `check`, `plan` and
`rehearse` call the same ones as a run. docs/architecture.md has a worked example.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from megatron_ext import registry

if TYPE_CHECKING:
    from argparse import Namespace
    from contextlib import ExitStack

    import torch
    from megatron.training.callbacks import Callback

    from megatron_ext.arguments.command import Command
    from megatron_ext.arguments.options import Options
    from megatron_ext.checkpoints.loading import Load
    from megatron_ext.convert.exporting import Export
    from megatron_ext.inference.evaluation import Measure
    from megatron_ext.inference.model import LanguageModel
    from megatron_ext.job.inputs import Inputs
    from megatron_ext.launch.machine import Machine
    from megatron_ext.models.builder import GPTConfig
    from megatron_ext.preflight.toy import Toy
    from megatron_ext.training.run import Run

ModelHook = Callable[[Any], None]
"""Changes one chunk of the model in place."""
Save = Callable[..., None]
"""Has the arguments of Megatron's `save_checkpoint`."""

_REGISTRY = "megatron_ext.features:BUILT_IN"


def registered_features() -> tuple[type[Feature], ...]:
    built_in = [pkgutil.resolve_name(name) for name in pkgutil.resolve_name(_REGISTRY)]
    return (*built_in, *registry.FEATURES.values())


class Feature:
    name: ClassVar[str]
    """Its heading in --help."""
    options: ClassVar[type[Options] | None] = None
    switch: ClassVar[str] = ""
    """The dest of the flag that turns it on."""
    has_own_activations: ClassVar[bool] = False
    """Whether it keeps some that `plan` does not count, and so must mention."""

    def __init__(self, command: Command) -> None:
        self.command = command

    @property
    def args(self) -> Namespace:
        return self.command.args

    def is_on(self) -> bool:
        return bool(getattr(self.args, self.switch))

    @classmethod
    def option_groups(cls) -> list[type[Options]]:
        return [cls.options] if cls.options else []

    @classmethod
    def dests(cls) -> list[str]:
        """Those of its options, after that of its switch, which may be one of Megatron's."""
        return [cls.switch, *(dest for group in cls.option_groups() for dest in group.facts())]

    # The flags, in the order of validation.

    def set_defaults(self) -> None:
        """Right after parsing, even if the feature is off. The saved config has these values."""

    def find_model(self) -> None:
        """Name a checkpoint to start from, which may have to be made first."""

    def restore(self, stored: Namespace) -> None:
        """For --use-checkpoint-args. It is called even if the feature is off."""
        for dest, value in self.describe(stored).items():
            self.command.inherit(dest, value)

    def adapt(self) -> None:
        """Derive other flags from the feature's own, whose ranges have been checked."""

    def fit(self, machine: Machine) -> None:
        """Derive what depends on the device and the kernels, which have now been chosen."""

    def problems(self) -> Iterable[str]:
        """What is wrong with the flags, now that all are final."""
        return ()

    def open_files(self, inputs: Inputs) -> Iterable[str]:
        """Read the feature's files, and give what is wrong with them."""
        return ()

    # The model.

    def model_config(self, config: GPTConfig) -> GPTConfig:
        """Another config, and with it another builder, for a model of the feature's own class."""
        return config

    def model_hooks(self) -> list[ModelHook]:
        """They run once a chunk is built, before it is wrapped for DDP or loaded."""
        return []

    def owns(self, name: str) -> bool:
        """Whether it adds this parameter to a frozen model, whose checkpoint then lacks it."""
        return False

    # The run.

    def set_up_process(self, stack: ExitStack) -> None:
        """Change this process until `stack` closes. Inference starts with it too."""

    def callbacks(self, run: Run) -> dict[str, Callback]:
        """A key names the callback's state in a checkpoint, so it must never change."""
        return {}

    def around_datasets(self, datasets: Any) -> Any:
        """Others in place of the three that the task or the caller has built on this rank."""
        return datasets

    def finish(self) -> None:
        """After a run that has reached its end, and has let go of Megatron."""

    # Checkpoints.

    def describe(self, args: Namespace | None) -> dict[str, Any]:
        """The feature's part of a run's or a checkpoint's model. It is empty if there is none."""
        if self.options is None or not getattr(args, self.switch, None):
            return {}
        dests = [dest for dest, facts in self.options.facts().items() if facts.checkpoint]
        return {dest: getattr(args, dest) for dest in dests if hasattr(args, dest)}

    def stored(self) -> dict[str, Any]:
        """Plain values that checkpoints hold beside the flags, as attributes of their `args`."""
        return {}

    def before_load(self, load: Load) -> None:
        """Choose what is loaded, or prepare the model for it."""

    def after_load(self, load: Load) -> None:
        """Change the weights that have been loaded."""

    def around_save(self, save: Save) -> Save:
        return save

    # Other commands.

    def for_inference(self, model: LanguageModel) -> None:
        """Make a loaded model fit to evaluate and generate."""

    def for_evaluate(self) -> Measure:
        """What a switch of `Use.EVALUATE` adds to evaluate. The model is loaded after this call."""
        raise NotImplementedError

    def for_export(self, export: Export) -> None:
        """Change what export-hf writes. It is called even if the feature is off."""

    def bytes_per_trained_weight(self) -> float:
        """The device memory that it adds, for `plan`. It is sharded as the optimizer's state is."""
        return 0

    def shrink(self, toy: Toy) -> None:
        """What a rehearsal needs beyond the options' toy values."""


@dataclass(frozen=True)
class BatchField:
    """A tensor that a task's samples have beside a GPT's."""

    dtype: torch.dtype
    shape: tuple[int, ...] | None = None
    """Of one sample. `None` is a value for each token, which is packed and split as labels are."""


class Task(Feature):
    """What a run trains on, and how. The registry's first task is taken if no other is on."""

    task_name: ClassVar[str]
    """Its value of --task."""
    own_options: ClassVar[tuple[type[Options], ...]] = ()
    """Flags that exist only under --task, and so leave their names free in other runs."""
    reads_corpora: ClassVar[bool] = False
    """Whether --data-path names tokenized corpora, which the core then checks."""
    packs_documents: ClassVar[bool] = False
    """Whether a sample holds several documents, with their `cu_seqlens`."""
    serves: ClassVar[str] = ""
    """The dests of flags that it reads, and that other runs note as idle."""
    passes_per_sample: ClassVar[int] = 1
    """For `plan`: how many sequences' activations a sample keeps."""

    @classmethod
    def option_groups(cls) -> list[type[Options]]:
        return [*super().option_groups(), *cls.own_options]

    def is_chosen(self) -> bool:
        return getattr(self.args, "megatron_ext_task", None) == self.task_name

    def needs_data_path(self) -> bool:
        return True

    def samples_per_epoch(self) -> float:
        """For --train-epochs."""
        raise NotImplementedError

    def datasets(self, run: Run, counts: Any, vp_stage: int | None) -> Any:
        """Those for training, validation and test, on every rank. `counts` are their lengths."""
        raise NotImplementedError

    def batch_fields(self, run: Run) -> dict[str, BatchField]:
        """By key in a sample. `BatchReader` carries these to every rank that reads the batch."""
        return {}

    def forward_step(self, run: Run) -> Callable[..., Any]:
        """Megatron's `(data_iterator, model) -> (output, loss_function)`."""
        raise NotImplementedError
