"""`--config` and `--yaml-cfg`: YAML becomes settings, which go through the same parser as flags."""

import dataclasses
import re
from argparse import Action
from collections.abc import Iterator

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.exclusive import EXCLUSIVE
from megatron_ext.arguments.legacy.flags import MIGRATIONS
from megatron_ext.arguments.settings import Setting
from megatron_ext.arguments.yaml.files import Entry, Value, read_layers
from megatron_ext.arguments.yaml.interpolation import Interpolator, escape
from megatron_ext.arguments.yaml.upstream_layout import from_upstream_layout
from megatron_ext.errors import UsageError

CONFIG_FLAGS = ("--config", "--yaml-cfg")

_VARIABLES = "vars"
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_SAME_SETTING = [
    ("position_embedding_type", "use_rotary_position_embeddings"),
    ("recompute_granularity", "recompute_activations"),
    ("mtp_num_layers", "num_nextn_predict_layers"),
    ("mtp_loss_scaling_factor", "mtp_loss_scale"),
]
_PER_SPLIT_DATA = (
    "train_data_path",
    "valid_data_path",
    "test_data_path",
    "per_split_data_args_path",
)
# Flags whose one value is a list in a syntax of its own.
_COMMA_LISTS = ("split", "window_size", "phase_transition_iterations")
_BRACKET_LISTS = (
    "moe_layer_freq",
    "no_rope_freq",
    "window_attn_skip_freq",
    "linear_attention_freq",
    "csa_compress_ratios",
)


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    entries: list[Entry]
    has_upstreams_layout: bool


def read_config_files(command: Command, typed: list[Setting]) -> list[ConfigFile]:
    """The YAML files among `typed`, each after those that it extends."""
    files = []
    for setting in typed:
        flag = setting.flag.replace("_", "-")
        if flag in CONFIG_FLAGS and _action_of_flag(command, flag) and setting.values:
            layers = read_layers(setting.values[0])
            files += [ConfigFile(entries, flag == "--yaml-cfg") for entries in layers]
    return files


def settings_from_configs(
    command: Command, files: list[ConfigFile], typed: list[Setting]
) -> list[Setting]:
    """What the files set, less whatever `typed` sets itself."""
    layers = [
        from_upstream_layout(command, file.entries) if file.has_upstreams_layout else file.entries
        for file in files
    ]
    return list(_Merged(command, layers, typed).settings()) if layers else []


def _action_of_flag(command: Command, flag: str) -> Action | None:
    return command.parser._option_string_actions.get(flag)


class _Merged:
    """All files' entries by slot: the dest that each sets, wherever in its file it stands."""

    def __init__(self, command: Command, layers: list[list[Entry]], typed: list[Setting]) -> None:
        self.command = command
        self.by_dashed_name = {
            flag.replace("_", "-"): action
            for flag, action in command.parser._option_string_actions.items()
        }
        self.entries: dict[str, Entry] = {}
        for layer in layers:
            self._add(layer)
        self.typed: dict[str, Value] = {}
        for setting in typed:
            if action := _action_of_flag(command, setting.flag):
                values = [escape(value) for value in setting.values]
                self.typed[action.dest] = values[0] if len(values) == 1 else values or "true"
                self._displace(action.dest)

    def _lookup(self, key: str) -> tuple[Action | None, bool]:
        """The action that a key means, and whether the key is its flag's name and not its dest."""
        if action := self.by_dashed_name.get("--" + key.lstrip("-").replace("_", "-")):
            return action, True
        return self.command.actions.get(key.replace("-", "_")), False

    def _slot(self, path: tuple[str, ...]) -> str:
        if path[0] == _VARIABLES and len(path) > 1:
            return ".".join(path)
        action, _ = self._lookup(path[-1])
        migration = MIGRATIONS.get("--" + path[-1].lstrip("-").replace("_", "-"))
        if action is None and migration and migration.kind == "renamed":
            action, _ = self._lookup(migration.text.split()[0])
        return action.dest if action else path[-1].lstrip("-").replace("-", "_")

    def _add(self, layer: list[Entry]) -> None:
        own: dict[str, Entry] = {}
        for entry in layer:
            slot = self._slot(entry.path)
            if slot in own and own[slot].line < entry.line and own[slot].value != entry.value:
                repeats = f"{entry.path[-1]} repeats line {own[slot].line}"
                self.command.notices.append(f"{entry.source}: {repeats}; the last one wins.")
            own[slot] = entry
        for slot, entry in own.items():
            if entry.value is not None and _BOOLEANS.get(str(entry.value).lower()) is not False:
                self._displace(slot)
        self.entries |= own

    def _displace(self, dest: str) -> None:
        """A later choice replaces its rivals too: `--fp16` beats a file's `bf16: true`."""
        for group in (*EXCLUSIVE, *_SAME_SETTING):
            for rival in group if dest in group else ():
                if rival != dest:
                    self.entries.pop(rival, None)
        if dest in _PER_SPLIT_DATA:
            for rival in ("split", "mock_data", "data_path", "data_args_path"):
                self.entries.pop(rival, None)

    def settings(self) -> Iterator[Setting]:
        values: dict[str, Value] = {
            dest: str(action.default)
            for dest, action in self.command.actions.items()
            if isinstance(action.default, int | float | str)
        }
        values |= {slot: entry.value for slot, entry in self.entries.items()} | self.typed

        def slot_of(name: str) -> str | None:
            path = tuple(name.lstrip(".").split("."))
            return slot if (slot := self._slot(path)) in values else None

        interpolator = Interpolator(values, slot_of)
        for slot, entry in self.entries.items():
            if slot in self.typed or slot.startswith(f"{_VARIABLES}."):
                continue
            try:
                if entry.value == "???":
                    self.command.unanswered.add(slot)
                    raise UsageError(f"it must be given. Pass {self.command.flag(slot)}.")
                if setting := self._setting(entry, interpolator.resolve(slot)):
                    yield setting
            except UsageError as error:
                self.command.problems.append(
                    f"{entry.source}: {entry.path[-1]}: {error.problems[0]}"
                )

    def _setting(self, entry: Entry, value: Value) -> Setting | None:
        action, by_flag = self._lookup(entry.path[-1])
        if action is None:
            return _unknown(entry, value)
        if value is None or value == []:
            self.command.pinned.add(action.dest)
            return None
        if action.type is str and str(value).lower() in ("none", "false") and not action.choices:
            self.command.notices.append(
                f"{entry.source}: {entry.path[-1]} is the text {value!r}. null means no value."
            )
        if action.dest in ("config", "yaml_cfg", "help"):
            raise UsageError("this is not a setting. To build on another file, use extends.")
        flag = action.option_strings[0] if action.option_strings else ""
        if action.nargs != 0:
            return Setting(flag, _words(action, value), entry.source)
        if (is_on := _BOOLEANS.get(str(value).lower())) is None:
            raise UsageError(f"this is a switch, so true or false, not {value}.")
        wanted = is_on == bool(action.const) if by_flag and action.const is not None else is_on
        self.command.pinned.add(action.dest)
        setting = self.command.setting_for(action.dest, wanted)
        return setting and dataclasses.replace(setting, source=entry.source)


def _unknown(entry: Entry, value: Value) -> Setting | None:
    """Left to the parser, which knows the older flags and suggests the nearest."""
    flag = "--" + entry.path[-1].lstrip("-").replace("_", "-")
    words = value if isinstance(value, list) else [] if value is None else [value]
    is_on = _BOOLEANS.get(str(value).lower())
    # A key with nothing under it may be a section whose lines are commented out.
    if value is None or (is_on is False and flag in MIGRATIONS):
        return None
    is_on = is_on and (value != "1" or "{}" not in getattr(MIGRATIONS.get(flag), "text", "{}"))
    return Setting(flag, () if is_on else tuple(words), entry.source)


def _words(action: Action, value: str | list[str]) -> tuple[str, ...]:
    takes_one = action.nargs in (None, "?")
    if isinstance(value, str):
        words = [value] if takes_one else value.split()
    elif takes_one and action.dest in _COMMA_LISTS + _BRACKET_LISTS:
        joined = ",".join(value)
        words = [joined if action.dest in _COMMA_LISTS else f"[{joined}]"]
    else:
        words = value
    return tuple(_whole(word) if action.type is int else word for word in words)


def _whole(word: str) -> str:
    """1e4 and 8.0 are ways to write a whole number in YAML."""
    is_number = re.fullmatch(r"\s*\d+(\.\d*)?([eE]\+?\d\d?)?\s*", word)
    is_whole = is_number and not word.strip().isdecimal() and float(word).is_integer()
    return str(int(float(word))) if is_whole else word
