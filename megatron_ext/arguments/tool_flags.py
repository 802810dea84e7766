"""Flags from a sub-command's own options, without Megatron.

Upstream's `ArgumentGroupFactory` does this for a training run, but importing it takes seconds,
which is longer than `plot` or `inspect` run. A test holds the two to the same flags and help.
"""

import ast
import inspect
import itertools
from argparse import ArgumentParser
from dataclasses import MISSING, Field, fields
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from megatron_ext.arguments.options import Options, flag_of


def add_tool_flags(parser: ArgumentParser, title: str, options: type[Options]) -> None:
    """Declare a dataclass's fields as flags, and keep their facts with the parser."""
    vars(parser).setdefault("facts", {}).update(options.facts())
    group = parser.add_argument_group(title, options.__doc__)
    types = get_type_hints(options)
    docstrings = _field_docstrings(options)
    for field in fields(options):
        default = _default(field)
        flags = [flag_of(field.name)]
        keywords = _value_keywords(types[field.name])
        if keywords["type"] is bool:
            keywords = {"action": "store_true" if default is False else "store_false"}
            if default is not False:
                flags = [flag_of(f"no_{field.name}"), flag_of(f"disable_{field.name}")]
        keywords |= {"dest": field.name, "default": default, "help": docstrings.get(field.name, "")}
        keywords |= field.metadata.get("argparse_meta", {})
        flags = keywords.pop("arg_names", flags)
        group.add_argument(*flags, **keywords)


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _value_keywords(annotation: Any) -> dict[str, Any]:
    """What `add_argument` must know to read a value of this type."""
    origin = get_origin(annotation)
    members = get_args(annotation)
    if origin is None:
        return {"type": annotation}
    if origin is Literal:
        return {"type": type(members[0]), "choices": members}
    (inner,) = (member for member in members if member is not NoneType)
    keywords = _value_keywords(inner)
    if origin is list:
        keywords["nargs"] = "+"
    return keywords


def _field_docstrings(options: type[Options]) -> dict[str, str]:
    """Python drops a string that follows a field, so it is read from the source."""
    docstrings = {}
    for kind in options.__mro__[: options.__mro__.index(Options)]:
        (definition,) = ast.parse(inspect.getsource(kind)).body
        assert isinstance(definition, ast.ClassDef)
        for statement, following in itertools.pairwise(definition.body):
            match statement, following:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = " ".join(text.split())
    return docstrings
