"""A checkpoint finds its tokenizer from any working folder.

It keeps the paths as they were typed, which still hold if a whole project has moved, and beside
them their absolute forms.
"""

from __future__ import annotations

import os
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from megatron_ext.feature import Feature
from megatron_ext.files.versions import require_known_version

if TYPE_CHECKING:
    from megatron_ext.convert.exporting import Export

_VERSION = 1
_DESTS = ("tokenizer_model", "vocab_file", "merge_file")


class TokenizerPaths(Feature):
    name = "tokenizer paths"
    switch = "save"

    def stored(self) -> dict[str, Any]:
        typed = {dest: getattr(self.args, dest) for dest in _DESTS}
        paths = {
            dest: os.path.abspath(path)
            for dest, path in typed.items()
            if path and os.path.exists(path) and not os.path.isabs(path)
        }
        return {"absolute_tokenizer_paths": {"version": _VERSION, "paths": paths}} if paths else {}

    def restore(self, stored: Namespace) -> None:
        for dest, path in _still_there(stored).items():
            if getattr(self.args, dest) == getattr(stored, dest):
                self.command.inherit(dest, path)

    def for_export(self, export: Export) -> None:
        vars(export.model).update(_still_there(export.model))


def _still_there(stored: Namespace) -> dict[str, str]:
    record = getattr(stored, "absolute_tokenizer_paths", {"version": _VERSION, "paths": {}})
    require_known_version(record["version"], _VERSION, "the checkpoint")
    return {dest: path for dest, path in record["paths"].items() if os.path.exists(path)}
