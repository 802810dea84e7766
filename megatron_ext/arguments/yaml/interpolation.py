"""`${...}` in YAML values. OmegaConf resolves it, once it is known to end and to be small."""

import functools
import re
from collections.abc import Callable, Mapping

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megatron_ext.arguments.yaml.files import DEEPEST_NESTING, MOST_BYTES, Value
from megatron_ext.errors import UsageError

MOST_EXPANSIONS = 1000

_OPENING = re.compile(r"(?<!\\)((?:\\\\)*)\$\{\s*([^${}:]*?)\s*([}:]|(?=\$\{))")


def escape(text: str) -> str:
    """Make `text` mean itself."""
    if text == "???":
        return "\\???"
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + "\\${", text)


class Interpolator:
    def __init__(self, values: Mapping[str, Value], slot_of: Callable[[str], str | None]) -> None:
        """`slot_of` finds the key in `values` that a reference's name stands for."""
        self._values, self._slot_of = values, slot_of
        self._names = {slot: f"value{index}" for index, slot in enumerate(values)}
        self._reached: dict[str, Value] = {}
        self._weigh = functools.cache(self._weigh_uncached)
        self._chain: list[str] = []

    def resolve(self, slot: str) -> Value:
        value = self._values[slot]
        if value is None or "${" not in str(value):
            return "???" if value == "\\???" else value
        self._chain = []
        self._weigh(slot)
        try:
            resolved = OmegaConf.create(self._reached)[self._names[slot]]
            if OmegaConf.is_list(resolved):
                return [str(item) for item in resolved]
            return None if resolved is None else str(resolved)
        except (OmegaConfBaseException, RecursionError) as error:
            reason = str(error).splitlines()[0]
            if unset := re.search(r"Environment variable '(.*?)' not found", reason):
                raise UsageError(f"the environment variable {unset[1]} is not set.") from error
            if "Missing" in type(error).__name__ or "MissingMandatoryValue" in reason:
                raise UsageError("it refers to a value that is still ???.") from error
            raise UsageError(f"cannot resolve {value}: {reason}") from error

    def _weigh_uncached(self, slot: str) -> tuple[int, int, int]:
        """The characters, references and depth of references that resolving `slot` comes to."""
        if slot in self._chain:
            raise UsageError(f"circular references: {' -> '.join([*self._chain, slot])}.")
        too_deep = UsageError(f"references are chained beyond the limit of {DEEPEST_NESTING}.")
        if len(self._chain) > DEEPEST_NESTING:
            raise too_deep
        self._chain.append(slot)
        value = self._values[slot]
        references: list[str | None] = []

        def rewrite(match: re.Match[str]) -> str:
            backslashes, name, closing = match.groups()
            if closing == ":" and name in ("oc.env", "env"):
                references.append(None)
                return f"{backslashes}${{oc.env:"
            if closing == "}" and (target := self._slot_of(name)):
                references.append(target)
                return f"{backslashes}${{{self._names[target]}}}"
            if closing == "}" and re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
                references.append(None)
                return f"{backslashes}${{oc.env:{name}}}"
            raise UsageError(f"${{{name}...}} names neither a key that is set nor oc.env.")

        if isinstance(value, list):
            rewritten: Value = [_OPENING.sub(rewrite, item) for item in value]
        else:
            rewritten = value and _OPENING.sub(rewrite, value)
        weights = [self._weigh(target) if target else (0, 0, 0) for target in references]
        size = len(str(value)) + sum(weight[0] for weight in weights)
        count = len(weights) + sum(weight[1] for weight in weights)
        depth = max((weight[2] + 1 for weight in weights), default=0)
        if size > MOST_BYTES or count > MOST_EXPANSIONS:
            raise UsageError(
                f"it expands beyond the limits of 1 MiB and {MOST_EXPANSIONS} references."
            )
        if depth > DEEPEST_NESTING:
            raise too_deep
        self._reached[self._names[self._chain.pop()]] = rewritten
        return size, count, depth
