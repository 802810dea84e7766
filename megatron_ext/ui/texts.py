"""The page's words, in English and in Chinese. They are in `assets/en.toml` and `zh.toml`."""

import functools
import re
import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Any

LANGUAGES = {"en": "English", "zh": "中文"}


def asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")


@functools.cache
def catalog(language: str) -> dict[str, dict[str, str]]:
    return tomllib.loads(asset(f"{language}.toml"))


@dataclass(frozen=True)
class Translator:
    """`say("runs.stop")` is the text `stop` of the table `[runs]`."""

    language: str = "en"

    def __call__(self, key: str, **values: Any) -> str:
        table, name = key.split(".")
        text = catalog(self.language)[table][name]
        return text.format(**values) if values else text

    def has(self, key: str) -> bool:
        table, name = key.split(".")
        return name in catalog(self.language).get(table, {})

    def message(self, text: str) -> str:
        """A message of `check` or `plan`. It stays in English unless `[messages]` has it."""
        for pattern, translation in catalog(self.language).get("messages", {}).items():
            if found := re.fullmatch(pattern, text, re.DOTALL):
                return translation.format(*found.groups())
        return text
