"""Each message that docs/errors.md quotes is still in the source, so a search for it finds it."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Other libraries' messages are in a table with another header.
_TABLE = re.compile(r"^\| The message says \|.*\n\|.*\n((?:\|.*\n?)+)", re.MULTILINE)


def first_cells():
    tables = _TABLE.findall((ROOT / "docs/errors.md").read_text())
    return [row.split("|")[1].strip() for table in tables for row in table.splitlines()]


def string_constants(path):
    """The literal parts of f-strings count. Docstrings do not, since no user is shown them."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node for node in nodes if isinstance(node, ast.Constant))
    return [
        each.value for each in constants if isinstance(each.value, str) and each not in docstrings
    ]


def test_each_row_quotes_one_fragment():
    cells = first_cells()
    assert len(cells) >= 40
    assert [cell for cell in cells if not re.fullmatch("`[^`]+`", cell)] == []


def test_each_fragment_is_in_the_source():
    strings = [
        text for path in ROOT.glob("megatron_ext/**/*.py") for text in string_constants(path)
    ]
    fragments = [cell.strip("`") for cell in first_cells()]
    assert [each for each in fragments if not any(each in text for text in strings)] == []
