"""Models that a plugin has changed. Their checkpoints say so, since the flags alone do not.

Without the plugin, the same weights might load into a plain GPT and compute something else.
"""

from __future__ import annotations

import shlex
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_ext import registry
from megatron_ext.errors import UsageError, print_notices
from megatron_ext.feature import Feature
from megatron_ext.files.versions import require_known_version
from megatron_ext.job.inputs import Inputs
from megatron_ext.toolkit.callers_model import BuiltByCaller

if TYPE_CHECKING:
    from megatron_ext.convert.exporting import Export
    from megatron_ext.inference.model import LanguageModel
    from megatron_ext.preflight.toy import Toy

_VERSION = 1


class PluginModels(Feature):
    name = "plugins"
    switch = "plugin"

    def is_on(self) -> bool:
        return bool(
            registry.FEATURES or self.args.spec or self.args.load or self.args.pretrained_checkpoint
        )

    def _in_this_run(self) -> list[str]:
        """The names of the plugins' features that are on, and have a hand in the model."""
        theirs = [each for each in self.command.active if type(each) in registry.FEATURES.values()]
        return [
            each.name
            for each in theirs
            if each.model_hooks() or type(each).model_config is not Feature.model_config
        ]

    def _in_checkpoint(self, stored: Namespace | None) -> list[str]:
        record = getattr(stored, "plugin_models", None)
        if record is None:
            return []
        require_known_version(record["version"], _VERSION, "the checkpoint")
        return record["features"]

    def stored(self) -> dict[str, Any]:
        names = self._in_this_run()
        return {"plugin_models": {"version": _VERSION, "features": names}} if names else {}

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        loaded = inputs.checkpoint
        if loaded is None:
            return
        builds_its_own = any(isinstance(each, BuiltByCaller) for each in self.command.features)
        if hasattr(loaded.args, "built_by") and not builds_its_own:
            self.command.notices.append(_caveat(loaded.folder, loaded.args))
        spec = getattr(loaded.args, "spec", None)
        if spec and not (self.args.spec or spec[0].startswith(("local", "megatron."))):
            yield f"{loaded.folder} has the layers of --spec {shlex.join(spec)}. Pass that again."
        known = {feature.name for feature in self.command.features}
        for name in self._in_checkpoint(loaded.args):
            if name not in known:
                yield f"{loaded.folder} was trained with {name}. Pass the --plugin that has it."
            elif name not in self._in_this_run():
                self.command.notices.append(
                    f"{loaded.folder} was trained with {name}, which is off."
                )

    def shrink(self, toy: Toy) -> None:
        # Megatron's own specs need Transformer Engine. A user's has been imported here, so may not.
        if self.args.spec and not self.args.spec[0].startswith("megatron."):
            toy.changes.pop("spec", None)
            toy.untried[:] = [each for each in toy.untried if each != self.command.spell("spec")]

    def for_inference(self, model: LanguageModel) -> None:
        model.is_custom = bool(self._in_this_run())

    def for_export(self, export: Export) -> None:
        if names := self._in_checkpoint(export.model):
            raise UsageError(
                f"{export.step} was trained with {names[0]}, which transformers lacks."
            )
        if hasattr(export.model, "built_by"):
            print_notices([_caveat(export.step, export.model)])


def _caveat(step: Path, stored: Any) -> str:
    return f"WARNING: the model in {step} was built by {stored.built_by}. Here it is a plain GPT."
