import argparse
import inspect

import pytest
from hypothesis import given
from hypothesis import strategies as st
from megatron.training import arguments as upstream
from megatron.training import get_args

from megatron_ext import parse_and_validate_args, parse_args
from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.settings import split_words
from tests.harness.commands import UPSTREAM_COMMANDS
from tests.harness.runs import TINY

UPSTREAM_PARSER = upstream.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))


def assert_upstreams_values(ours, theirs):
    assert {name: getattr(ours, name) for name in vars(theirs)} == vars(theirs)


def test_the_signature_is_upstreams():
    def shape(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert shape(parse_args) == shape(upstream.parse_args)


@pytest.mark.parametrize("flags", ["", *UPSTREAM_COMMANDS.values()])
def test_upstream_attributes_have_upstreams_values(flags, argv, monkeypatch):
    argv(flags)
    for name, value in {"RANK": "3", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert_upstreams_values(parse_args(), upstream.parse_args())


def words_for(action, flag):
    value = {int: "3", float: "0.5", str: "a b", None: "x=1"}.get(action.type)
    if action.choices:
        value = str(getattr(last := list(action.choices)[-1], "name", last))
    count = {None: 1, "+": 2, "*": 2}.get(action.nargs, action.nargs)
    return [flag, *[value] * count] if value or not count else []


@pytest.mark.parametrize("spelling", [0, -1])
def test_every_upstream_flag_parses_as_upstream_parses_it(spelling):
    reads_a_file = {"help", "yaml_cfg", "enable_msc"}
    actions = [action for action in UPSTREAM_PARSER._actions if action.dest not in reads_a_file]
    words = [word for a in actions for word in words_for(a, a.option_strings[spelling])]
    command = read_command(words)
    assert len(command.settings) > 800 and command.problems == []
    assert_upstreams_values(command.args, UPSTREAM_PARSER.parse_args(words))


@given(
    st.lists(st.tuples(st.from_regex(r"--[a-z]{1,5}", fullmatch=True), st.text(), st.booleans()))
)
@pytest.mark.slow
def test_splitting_loses_no_value(flags):
    flags = [(flag, value, attached or value.startswith("--")) for flag, value, attached in flags]
    words = [w for f, v, attached in flags for w in ([f"{f}={v}"] if attached else [f, v])]
    assert [(s.flag, s.values) for s in split_words(words)] == [(f, (v,)) for f, v, _ in flags]


def test_redefined_flags_keep_upstreams_choices_and_add_ours():
    ours = read_command([]).actions
    for dest, added in {"normalization": "LightopRMSNorm", "transformer_impl": "torch"}.items():
        theirs = next(action for action in UPSTREAM_PARSER._actions if action.dest == dest)
        assert ours[dest].choices == [*theirs.choices, added]


def test_a_provider_adds_flags_positionals_and_its_own_version_of_our_flags(argv):
    def provider(parser):
        parser.add_argument("task")
        parser.add_argument("-q", action="count")
        parser.add_argument("-n")
        parser.add_argument("--tag", action="append")
        parser.add_argument("--rank", type=int, default=7)
        return parser

    argv("--lr 1 classify -q -n5 -q --tag a --tag=b")
    args = parse_args(provider)
    assert args.n == "5"
    assert (args.task, args.q, args.tag, args.rank, args.lr) == ("classify", 2, ["a", "b"], 7, 1)


def test_unknown_flags_are_ignored_only_on_request_and_never_silently(argv, capsys):
    argv("--mine 1 2 --lr 0.5")
    assert parse_args(ignore_unknown_args=True).lr == 0.5
    assert "ignoring the unknown flag --mine 1 2" in capsys.readouterr().err
    with pytest.raises(SystemExit) as stop:
        parse_args()
    assert stop.value.code == 2


def test_all_bad_words_are_listed_at_once():
    flags = "stray --lr fast --bf16 true --seed --normalization rmsnorm --attention-backend x"
    problems = "\n".join(read_command(flags.split()).problems)
    for expected in (
        "stray belongs to no flag",
        "--lr fast: expected a number",
        "--bf16 true: this is a switch",
        "--seed: needs a value",
        "--normalization rmsnorm: choose from LayerNorm, RMSNorm",
        "--attention-backend x: choose from flash",
    ):
        assert expected in problems


def test_help_lists_upstreams_flags_and_ours(argv, capsys):
    argv("--help")
    with pytest.raises(SystemExit) as stop:
        parse_args()
    text = capsys.readouterr().out
    assert stop.value.code == 0
    assert "--num-layers" in text and "--dist-url" in text and text.count("--normalization {") == 1


def test_validation_adapts_to_this_machine_and_registers_the_arguments(argv):
    argv(TINY.replace("--tokenizer-type NullTokenizer", ""))
    args = parse_and_validate_args(args_defaults={"tokenizer_type": "NullTokenizer", "lr": 9})
    assert get_args() is args
    assert (args.transformer_impl, args.distributed_backend) == ("torch", "gloo")
    assert (args.tokenizer_type, args.lr, args.kv_channels) == ("NullTokenizer", 1e-3, 8)
