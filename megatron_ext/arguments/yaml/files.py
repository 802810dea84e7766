"""YAML files as flat entries that know their line. Scalars stay text, for each flag to convert."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import yaml

from megatron_ext.errors import UsageError
from megatron_ext.files.text import read_text
from megatron_ext.files.versions import require_known_version

CONFIG_VERSION = 1
MOST_BYTES = 2**20
MOST_VALUES = 50_000
DEEPEST_NESTING = 16
MOST_FILES = 32

_NULLS = ("", "~", "null", "Null", "NULL")
_RECIPES = Path(str(resources.files("megatron_ext") / "recipes"))

Value = str | list[str] | None


@dataclass(frozen=True)
class Entry:
    path: tuple[str, ...]
    """The sections that it stands in, and then its key."""
    value: Value
    file: str
    line: int

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}"


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.yaml"))


def read_layers(name: str) -> list[list[Entry]]:
    """The entries of a file or recipe, after those of all that it extends."""
    layers: list[list[Entry]] = []

    def visit(name: str, folder: Path, chain: tuple[Path, ...], asked_at: str) -> None:
        path, label = _locate(name, folder, asked_at)
        if path.resolve() in chain:
            cycle = " -> ".join(each.name for each in (*chain, path))
            raise UsageError(f"{asked_at}: circular extends: {cycle}.")
        if len(chain) + len(layers) >= MOST_FILES:
            raise UsageError(f"{asked_at}: a config may be made of at most {MOST_FILES} files.")
        layer = []
        for entry in _Flattener(label).entries(_read(path, label)):
            if entry.path == ("extends",):
                for parent in _as_list(entry.value):
                    visit(parent, path.parent, (*chain, path.resolve()), entry.source)
            elif entry.path == ("config_version",):
                _check_version(entry)
            else:
                layer.append(entry)
        layers.append(layer)

    visit(name, Path(), (), "--config")
    return layers


def _as_list(value: Value) -> list[str]:
    if isinstance(value, str):
        return [value]
    return value or []


def _check_version(entry: Entry) -> None:
    version = entry.value
    if not (isinstance(version, str) and re.fullmatch(r"[0-9]{1,9}", version)):
        raise UsageError(f"{entry.source}: config_version must be a whole number.")
    require_known_version(int(version), CONFIG_VERSION, entry.file)


def _locate(name: str, folder: Path, asked_at: str) -> tuple[Path, str]:
    """The file that `name` stands for, and what messages call it. A pipe counts as a file."""
    path = folder / os.path.expanduser(name)
    if os.path.exists(path) and not path.is_dir():
        label = f"recipe {path.stem}" if path.parent == _RECIPES else os.path.normpath(path)
        return path, label
    if name in recipe_names():
        return _RECIPES / f"{name}.yaml", f"recipe {name}"
    raise UsageError(
        f"{asked_at}: {path} is neither a file nor a recipe. Recipes: {', '.join(recipe_names())}."
    )


def _read(path: Path, label: str) -> yaml.Node | None:
    text = read_text(path, MOST_BYTES)
    try:
        # Measured first, as a stream: building the tree recurses once for each level.
        depth = 0
        for count, event in enumerate(yaml.parse(text, yaml.BaseLoader)):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            _check_limits(label, depth, count)
        return yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{label}:{line}: not valid YAML: {error.problem}.") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{label}:{line}: not valid YAML: {error.reason}.") from error


def _check_limits(label: str, depth: int, values: int) -> None:
    if depth > DEEPEST_NESTING:
        raise UsageError(f"{label} is circular, or nested beyond the limit of {DEEPEST_NESTING}.")
    if values > MOST_VALUES:
        raise UsageError(f"{label} holds more than the limit of {MOST_VALUES:,} values.")


class _Flattener:
    """Turns one file's tree into entries, and counts its values against the limit."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.values = 0

    def entries(self, root: yaml.Node | None) -> list[Entry]:
        if root is None or (isinstance(root, yaml.ScalarNode) and not root.value):
            return []
        return list(self._mapping(root, (), 1))

    def _fail(self, node: yaml.Node, expected: str) -> UsageError:
        return UsageError(f"{self.label}:{node.start_mark.line + 1}: expected {expected}.")

    def _mapping(self, node: yaml.Node, path: tuple[str, ...], depth: int) -> Iterator[Entry]:
        if not isinstance(node, yaml.MappingNode):
            raise self._fail(node, "lines of the form `flag-name: value`")
        # What a merge key brings in comes first, so that the mapping's own keys win.
        for key, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            # Aliases repeat what they name, so the limits apply again to what they add up to.
            self.values += len(value.value) if isinstance(value, yaml.SequenceNode) else 1
            _check_limits(self.label, depth, self.values)
            name = self._text(key)
            if name == "<<":
                mappings = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for merged in reversed(mappings):
                    yield from self._mapping(merged, path, depth + 1)
            elif isinstance(value, yaml.MappingNode):
                yield from self._mapping(value, (*path, name), depth + 1)
            else:
                yield Entry((*path, name), self._value(value), self.label, key.start_mark.line + 1)

    def _value(self, node: yaml.Node) -> Value:
        if isinstance(node, yaml.SequenceNode):
            return [self._text(item) for item in node.value]
        is_null = isinstance(node, yaml.ScalarNode) and not node.style and node.value in _NULLS
        return None if is_null else self._text(node)

    def _text(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self._fail(node, "a plain value")
        is_text = node.tag == "tag:yaml.org,2002:str"
        if not is_text and not node.tag.endswith((":int", ":float", ":bool")):
            raise self._fail(node, "a value without a tag")
        return node.value
