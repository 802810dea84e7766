"""A patch: a named, reversible replacement of one attribute of Megatron or torch."""

import importlib
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any


class PatchError(RuntimeError):
    """The installed Megatron or torch is not one that a patch was written for."""


@dataclass(frozen=True)
class Situation:
    """What a patch's condition can ask about."""

    args: Namespace
    is_running: bool = True
    """Off while a command is only validated."""
    assumes_a_cluster: bool = False
    lacks_triton: bool = False


_live: list["Patch"] = []


def live_patches() -> list["Patch"]:
    return list(_live)


@dataclass(frozen=True)
class Patch:
    name: str
    reason: str
    target: str
    """`module:attribute`, or `module:Class.attribute`."""
    replace: Callable[[Any], Any]
    """Takes the original and returns what stands in for it."""
    when: Callable[[Situation], object] = lambda _: True
    adds: bool = False
    """Whether the attribute is one that upstream has failed to import."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        module, path = self.target.split(":")
        *parents, attribute = path.split(".")
        try:
            owner = importlib.import_module(module)
            for parent in parents:
                owner = getattr(owner, parent)
            original = None if self.adds else getattr(owner, attribute)
        except (ImportError, AttributeError) as error:
            raise PatchError(f"cannot apply the patch {self.name} to {self.target}") from error
        # As it is stored, so that a static method is one again afterwards.
        inherited, stored = attribute not in vars(owner), vars(owner).get(attribute)
        setattr(owner, attribute, self.replace(original))
        _live.append(self)
        try:
            yield
        finally:
            _live.remove(self)
            if inherited:
                delattr(owner, attribute)
            else:
                setattr(owner, attribute, stored)


@contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch.applied())
        yield


def returning(value: Any) -> Callable[[Any], Any]:
    """A `Patch.replace` that turns a function into one that only returns `value`."""
    return lambda _original: lambda *_args, **_kwargs: value
