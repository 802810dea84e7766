"""Reads the commands of a pasted bash script, without running any of it.

It knows quotes, comments, variables, arrays and arithmetic. What only running the script would
tell stays in the words as `${NAME}`: an argument, the output of a command, the environment, or a
variable that is set under a condition. `megatron-ext check --script` does run a script.
"""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.errors import UsageError

UNKNOWN = re.compile(r"\$[{(A-Za-z_]")
"""The start of what only a shell could fill in."""
_OF_A_COMMAND = "${...}"
MOST_CHARACTERS = 2**20
_MOST_DEPTH = 20

_BLANKS = re.compile(r"(?:[ \t]|\\\n|#[^\n]*)*")
_SEPARATOR = re.compile(r"&&|\|\||[\n;&|()]")
_HERE_DOCUMENT = re.compile(r"<<(?!<)-?\s*['\"\\]?(\w+)['\"]?")
_REDIRECTION = re.compile(r"(?:&|\d*)[<>]+&?[ \t]*")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=")
# Commands whose variables we do not follow: loops, input, arithmetic, and an array's single items.
_SETS_AS_IT_RUNS = re.compile(
    r"for[ \t]+\w+|(?:read|unset|let)[ \t][^\n;&|<]*|\(\(.*?\)\)|\w+(?=\[[^]\n]*\]\+?=)"
)
_PLAIN = re.compile(r"[^\s;&|()<>'\"\\$`]+")
_PLAIN_IN_QUOTES = re.compile(r'[^"\\$`]+')
_NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!])")
_REFERENCE = re.compile(r"(\w+)(\[[@*]\])?(?:(:?)([-=])(.*))?", re.DOTALL)

_DECLARES = {"export", "declare", "local", "readonly"}
_OPENS = {"if", "case", "for", "while", "until", "{"}
_CLOSES = {"fi", "esac", "done", "}"}
_INSIDE = {"then", "else", "elif", "do"}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: abs(left) // abs(right) * (-1 if left * right < 0 else 1),
}


@dataclass
class Shell:
    """What a script has set so far."""

    variables: dict[str, list[str]] = field(default_factory=dict)
    """Each is a list, as an array is."""
    flag_groups: dict[str, None] = field(default_factory=dict)
    """The variables that have held flags, in order."""
    exported: dict[str, None] = field(default_factory=dict)


class Script:
    def __init__(self, text: str, shell: Shell | None = None, depth: int = 0) -> None:
        if len(text) > MOST_CHARACTERS or depth > _MOST_DEPTH:
            raise _too_large()
        # Web pages put other spaces than the plain one between a command's words.
        self.text = re.sub(r"[^\S\n\t]", " ", text.replace("\r\n", "\n")).removeprefix("\ufeff")
        self.at = 0
        self.depth = depth
        self.shell = shell or Shell()
        self.variables = self.shell.variables
        self.expanded = 0
        self.open_blocks = 0
        self.open_brackets = 0
        self.is_chained = False
        self.terminator: str | None = None
        """Of a here-document that begins after this line."""

    def commands(self) -> list[list[str]]:
        found: list[list[str]] = []
        while self.at < len(self.text):
            found += self._unwrapped(self._command())
        return found

    def _command(self) -> list[str]:
        """The words up to the next separator."""
        start = self.at
        words: list[str] = []
        assigned: dict[str, list[str] | None] = {}  # With the values that they had.
        while self._take(_BLANKS) and self.at < len(self.text):
            if document := self._take(_HERE_DOCUMENT):
                self.terminator = document[1]
            elif self._take(_REDIRECTION):
                self._word()
            elif not words and (setting := self._take(_SETS_AS_IT_RUNS)):
                self.open_blocks += setting[0].split()[0] == "for"
                names = re.findall(r"[A-Za-z_]\w*", setting[0])
                self.variables |= {name: [_unknown(name)] for name in names}
            elif separator := self._take(_SEPARATOR):
                self._pass(separator[0], is_empty=not self.text[start : self.at].strip())
                break
            elif _DECLARES.issuperset(words[:1]) and (assignment := self._take(_ASSIGNMENT)):
                name = assignment[1]
                if not words:
                    assigned.setdefault(name, self.variables.get(name))
                elif words[0] == "export":
                    self.shell.exported[name] = None
                self._assign(name, appends=bool(assignment[2]))
            else:
                self._hand_to_the_command(assigned)
                words = self._without_keyword(words + self._word())
        return words

    def _pass(self, separator: str, is_empty: bool) -> None:
        if separator != "\n" or not is_empty:  # A line can end in && and go on in the next.
            self.is_chained = separator in ("&&", "||")
        # A case's patterns have closing brackets alone.
        self.open_brackets = max(0, self.open_brackets + (separator == "(") - (separator == ")"))
        if self.terminator and separator == "\n":
            self._take(re.compile(rf"(?ms).*?^[ \t]*{self.terminator}$"))
            self.terminator = None

    def _hand_to_the_command(self, assigned: dict[str, list[str] | None]) -> None:
        """In `NAME=1 command`, the value is only in that command's environment."""
        while assigned:
            name, before = assigned.popitem()
            self.shell.exported[name] = None
            del self.variables[name]
            if before is not None:
                self.variables[name] = before

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found

    def _inner(self, text: str) -> "Script":
        return Script(text, self.shell, self.depth + 1)

    def _without_keyword(self, words: list[str]) -> list[str]:
        if words[:1] == ["function"] and words[-1] == "{":
            words = ["{"]
        if len(words) != 1 or words[0] not in _OPENS | _CLOSES | _INSIDE:
            return words
        self.open_blocks += (words[0] in _OPENS) - (words[0] in _CLOSES)
        return []

    def _unwrapped(self, words: list[str]) -> list[list[str]]:
        """A command that is handed to `eval` or `bash -c` as a text is read too."""
        if words[:1] == ["eval"]:
            return self._inner(" ".join(words[1:])).commands()
        for shell, flag, text in zip(words, words[1:], words[2:], strict=False):
            if re.fullmatch(r"(.*/)?(ba)?sh", shell) and flag in ("-c", "-lc"):
                return self._inner(text).commands()
        return [words] if words else []

    def _assign(self, name: str, appends: bool) -> None:
        before = self.variables.get(name, []) if appends else []
        if self.text.startswith("(", self.at):
            value = before + self._array()
        else:
            value = ["".join(before[:1] + self._word(splits=False)), *before[1:]]
        if re.search(r"(^|\s)--\w", " ".join(value)):
            self.shell.flag_groups[name] = None
        # What it held before an append under a condition is still known.
        self.variables[name] = value if self._is_certain else [" ".join([*before, _unknown(name)])]

    @property
    def _is_certain(self) -> bool:
        """Whether this place is sure to be run, once, by the script's own shell."""
        return not (self.is_chained or self.open_blocks or self.open_brackets)

    def _array(self) -> list[str]:
        words: list[str] = []
        self.at += 1
        while self._take(_BLANKS) and not self.text.startswith(")", self.at):
            if self.at == len(self.text):
                raise UsageError("an array has no closing bracket.")
            if not (self._take(_SEPARATOR) or self._take(_REDIRECTION)):
                words += self._word()
        self.at += 1
        return words

    def _word(self, splits: bool = True) -> list[str]:
        """A variable outside quotes can make it several words, or none."""
        words: list[str | None] = [None]  # `None` is a word that has not begun.

        def add(first: str | None, *others: str | None) -> None:
            if first is not None:
                words[-1] = (words[-1] or "") + first
            words.extend(others)

        while self.at < len(self.text):
            character = self.text[self.at]
            if plain := self._take(_PLAIN):
                add(plain[0])
            elif character == "'":
                add(self._single_quoted())
            elif character == '"':
                if quoted := self._double_quoted():
                    add(*quoted)
            elif character == "\\":
                add(self.text[self.at + 1 : self.at + 2].strip("\n") or None)
                self.at += 2
            elif character in "$`":
                value = " ".join(self._expansion())
                add(*(each or None for each in (re.split(r"\s+", value) if splits else [value])))
            else:
                break
        return [word for word in words if word is not None]

    def _single_quoted(self) -> str:
        end = self.text.find("'", self.at + 1)
        if end < 0:
            raise self._unclosed("'", self.at)
        text, self.at = self.text[self.at + 1 : end], end + 1
        return text

    def _double_quoted(self) -> list[str]:
        """It is one word, unless it holds an array."""
        start = self.at
        self.at += 1
        words = [""]
        has_empty_array = False
        while not self.text.startswith('"', self.at):
            if self.at >= len(self.text):
                raise self._unclosed('"', start)
            if plain := self._take(_PLAIN_IN_QUOTES):
                words[-1] += plain[0]
            elif self.text[self.at] == "\\":
                escaped = self.text[self.at + 1 : self.at + 2]
                words[-1] += escaped.strip("\n") if escaped in '"\\$`\n' else f"\\{escaped}"
                self.at += 2
            else:
                values = self._expansion()
                has_empty_array |= not values
                words[-1] += "".join(values[:1])
                words += values[1:]
        self.at += 1
        return [] if has_empty_array and words == [""] else words

    def _expansion(self) -> list[str]:
        start = self.at
        if name := self._take(_NAME):
            values = self._value(name[1])
        elif self.text.startswith("${", start):
            values = self._reference(self._bracketed("{", "}"))
        elif self.text.startswith("$((", start):
            values = [self._arithmetic(self._bracketed("(", ")"))]
        elif self.text.startswith("$(", start):
            self._bracketed("(", ")")
            values = [_OF_A_COMMAND]
        elif self.text[start] == "`":
            self.at = self.text.find("`", start + 1) + 1 or len(self.text)
            values = [_OF_A_COMMAND]
        else:
            self.at += 1
            values = ["$"]
        self.expanded += sum(map(len, values)) + len(values)
        if self.expanded > MOST_CHARACTERS:
            raise _too_large()
        return values

    def _bracketed(self, opening: str, closing: str) -> str:
        start, depth = self.at, 0
        for end in range(start + 1, len(self.text)):
            depth += (self.text[end] == opening) - (self.text[end] == closing)
            if depth == 0:
                self.at = end + 1
                return self.text[start + 2 : end]
        raise self._unclosed(opening, start)

    def _value(self, name: str) -> list[str]:
        return self.variables.get(name, [_unknown(name)])[:1] or [""]

    def _reference(self, inside: str) -> list[str]:
        found = _REFERENCE.fullmatch(inside)
        if not found:
            return [_OF_A_COMMAND]
        name, as_array, colon, sign, default = found.groups()
        is_unset = name not in self.variables or (colon and not any(self.variables[name]))
        if default is not None and is_unset:
            inner = self._inner(default if default[:1] in "'\"" else f'"{default}"')
            value = ["".join(inner._word(splits=False))]
            if sign == "=":
                self.variables[name] = value if self._is_certain else [_unknown(name)]
            return value
        if as_array and name in self.variables:
            values = self.variables[name]
            return values if as_array == "[@]" else [" ".join(values)]
        return self._value(name)

    def _arithmetic(self, expression: str) -> str:
        def value_of(node: ast.expr) -> int:
            if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](value_of(node.left), value_of(node.right))
            return int(self._value(node.id)[0] if isinstance(node, ast.Name) else ast.unparse(node))

        try:
            filled_in = "".join(self._inner(f'"{expression}"')._word(splits=False))
            return str(value_of(ast.parse(filled_in, mode="eval").body))
        except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
            return _OF_A_COMMAND

    def _unclosed(self, character: str, place: int) -> UsageError:
        line = self.text.count("\n", 0, place) + 1
        return UsageError(f"the {character} in line {line} is never closed.")


def _unknown(name: str) -> str:
    return f"${{{name}}}"


def _too_large() -> UsageError:
    return UsageError("the text is beyond the limit of 1 MiB, or nests too deeply.")
