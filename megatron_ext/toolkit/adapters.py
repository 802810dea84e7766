"""The part that all features share which add weights to a trained model, and train only those.

An adapter here is any such set of weights: low-rank matrices, or a prompt encoder. A checkpoint
then holds only the adapters, and names the frozen model that they go on.
"""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from megatron_ext.arguments.command import Command
from megatron_ext.checkpoints.frozen_base import base_record, only
from megatron_ext.checkpoints.loading import Load
from megatron_ext.feature import Feature, ModelHook, Save
from megatron_ext.job.inputs import Inputs
from megatron_ext.toolkit.freezing import freeze_all_but


class AdapterFeature(Feature):
    base: Path | None = None
    """The frozen model's step, once it has been found."""

    def freezes_base(self) -> bool:
        return True

    def open_files(self, inputs: Inputs) -> Iterable[str]:
        loaded = inputs.checkpoint
        if loaded is None:
            return ["there is no model to fine-tune: give --pretrained-checkpoint."]
        if loaded.is_resumed and not has_adapters(self.command, loaded.args):
            return [f"{loaded.folder} holds a whole model. To start from it, add --finetune."]
        if not loaded.shapes:
            return [f"{loaded.folder} must be in the torch_dist format to be the base."]
        if self.freezes_base():
            self.base = loaded.base or loaded.folder
            if self.args.save and Path(self.args.save).resolve() == self.base.parent.resolve():
                return [f"{self.command.spell('save')} holds the frozen model. Choose another."]
        return []

    def model_hooks(self) -> list[ModelHook]:
        if not self.freezes_base():
            return []
        return [lambda model: freeze_all_but(model, self._is_trained)]

    def _is_trained(self, name: str) -> bool:
        """Another feature's weights, such as a new head, are trained and saved beside these."""
        return any(each.owns(name) for each in self.command.active)

    def stored(self) -> dict[str, Any]:
        return {"frozen_base": base_record(self.base)} if self.base else {}

    def before_load(self, load: Load) -> None:
        if not has_adapters(self.command, load.checkpoint.args):
            load.options |= only(lambda name: not self.owns(name))

    def around_save(self, save: Save) -> Save:
        return functools.partial(save, adapter_key_filter=self._is_trained) if self.base else save


def _adapter_features(command: Command) -> list[AdapterFeature]:
    """On or off."""
    return [each for each in command.features if isinstance(each, AdapterFeature)]


def freezes_base(command: Command) -> bool:
    return any(each.is_on() and each.freezes_base() for each in _adapter_features(command))


def has_adapters(command: Command, stored: Namespace | None) -> bool:
    return any(each.describe(stored) for each in _adapter_features(command))


def leave_out(load: Load, is_new: Callable[[str], bool]) -> None:
    """Load without these weights, which the checkpoint lacks, beside any that are left out."""
    hook = "model_sharded_state_dict_modifier"
    options = only(lambda name: not is_new(name))
    modifiers = [each[hook] for each in (load.options, options) if each.get(hook)]

    def modify(shards: dict[str, Any]) -> None:
        for modifier in modifiers:
            modifier(shards)

    load.options |= options | {hook: modify}
    load.may_lack.append(is_new)
