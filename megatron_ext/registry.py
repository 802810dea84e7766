"""What users' own code adds: tokenizer types, optimizers and features. `--plugin` imports it."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_ext.errors import UsageError

TOKENIZERS: dict[str, Callable[..., Any]] = {}
OPTIMIZERS: dict[str, Callable[..., Any]] = {}
FEATURES: dict[str, Any] = {}
PLUGINS: set[str] = set()
"""The modules that the user has named, and so has allowed to be imported."""


def register_tokenizer(name: str, build: Callable[..., Any]) -> None:
    """Add a `--tokenizer-type`. `build(tokenizer_config)` is given --tokenizer-model and the rest.

    Its result has `vocab_size`, `eod`, `tokenize(text)` and `detokenize(ids)`.
    """
    TOKENIZERS[name] = build


def register_optimizer(name: str, build: Callable[..., Any]) -> None:
    """Add an `--optimizer`. `build(param_groups, optimizer_config)` makes a torch optimizer."""
    OPTIMIZERS[name] = build


def register_feature[T](feature: type[T]) -> type[T]:
    """Add a subclass of `Feature`, after the built-in ones. It can be used as a decorator."""
    FEATURES[feature.__qualname__] = feature
    return feature


def load_plugin(name: str) -> str:
    """Import a Python file or a module. Returns a name for it that holds in any working folder."""
    path = Path(name).resolve()
    is_file = name.endswith(".py") or "/" in name
    if is_file and not (path.is_file() and path.suffix == ".py"):
        raise UsageError(f"--plugin {name}: no such Python file.")
    module = path.stem if is_file else name
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    if not all(module.split(".")):
        raise UsageError(f"--plugin {name!r} is neither a Python file nor a module.")
    importlib.invalidate_caches()
    try:
        found = importlib.import_module(module).__file__
    except ModuleNotFoundError as error:
        raise UsageError(f"--plugin {name}: {error}.") from error
    if is_file and Path(found or "").resolve() != path:
        raise UsageError(
            f"--plugin {name}: the name {module} is taken by {found}. Rename the file."
        )
    PLUGINS.add(module)
    return str(path) if is_file else name
