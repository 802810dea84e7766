"""YAML files as flat entries that know their line. Scalars stay text, for each flag to convert."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import yaml

from megatron_ext.errors import UsageError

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
        entries = _Flattener(label).entries(_read(path, label))
        for entry in entries:
            if entry.path == ("extends",):
                for parent in [entry.value] if isinstance(entry.value, str) else entry.value or []:
                    visit(parent, path.parent, (*chain, path.resolve()), entry.source)
            elif entry.path == ("config_version",) and entry.value != str(CONFIG_VERSION):
                raise UsageError(f"{entry.source}: this needs a newer megatron_ext. Upgrade it.")
        layers.append([e for e in entries if e.path not in (("extends",), ("config_version",))])

    visit(name, Path(), (), "--config")
    return layers


def _locate(name: str, folder: Path, asked_at: str) -> tuple[Path, str]:
    path = folder / os.path.expanduser(name)
    if os.path.exists(path) and not path.is_dir():
        return path, f"recipe {path.stem}" if path.parent == _RECIPES else os.path.normpath(path)
    if name in recipe_names():
        return _RECIPES / f"{name}.yaml", f"recipe {name}"
    raise UsageError(
        f"{asked_at}: {path} is neither a file nor a recipe. Recipes: {', '.join(recipe_names())}."
    )


def _read(path: Path, label: str) -> yaml.Node | None:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise UsageError(f"{label} is larger than the limit of {MOST_BYTES // 2**20} MiB.")
        # Measured first, as a stream: building the tree recurses once for each level.
        depth = 0
        for count, event in enumerate(yaml.parse(content, yaml.BaseLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            _check_limits(label, depth, count)
        return yaml.compose(content, yaml.BaseLoader)
    except OSError as error:
        raise UsageError(f"cannot read {label}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{label}:{line}: not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{label} is not text in UTF-8, or in UTF-16 with a BOM.") from error


def _check_limits(label: str, depth: int, values: int) -> None:
    if depth > DEEPEST_NESTING:
        raise UsageError(f"{label} is circular, or nested beyond the limit of {DEEPEST_NESTING}.")
    if values > MOST_VALUES:
        raise UsageError(f"{label} holds more than the limit of {MOST_VALUES:,} values.")


class _Flattener:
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
                for merged in reversed(value.value) if value.id == "sequence" else [value]:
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
        if node.tag != "tag:yaml.org,2002:str" and not node.tag.endswith(
            (":int", ":float", ":bool")
        ):
            raise self._fail(node, "a value without a tag")
        return node.value
