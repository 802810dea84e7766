"""Each flag of ours is named by a test. Upstream's own flags are upstream's to test."""

import argparse
import re
from collections import defaultdict
from pathlib import Path

from megatron_ext.cli import COMMANDS
from tests.golden.runs import flags_of

TESTS = Path(__file__).parents[1]


def upstreams_flags():
    from megatron.training.argument_utils import ArgumentGroupFactory
    from megatron.training.arguments import add_megatron_arguments
    from megatron.training.config import TokenizerConfig

    training = add_megatron_arguments(argparse.ArgumentParser())
    tokenizer = argparse.ArgumentParser()
    ArgumentGroupFactory(TokenizerConfig).build_group(tokenizer)
    return {*training._option_string_actions, *tokenizer._option_string_actions}


def spellings_by_flag(command):
    """Each set holds the names of one flag: those that do the same to the same destination."""
    spellings = defaultdict(set)
    for name, facts in flags_of(command).items():
        if name.startswith("-"):
            spellings[facts["dest"], repr(facts.get("const"))].add(name)
    return spellings.values()


def flags_named_by_tests():
    named = set()
    for path in TESTS.rglob("*.py"):
        if path != Path(__file__):
            named.update(re.findall(r"(?<![\w-])--?\w[\w-]*", path.read_text("utf-8")))
    return named


def test_each_flag_of_ours_is_named_by_a_test():
    covered = upstreams_flags() | flags_named_by_tests()
    untested = defaultdict(list)
    for command in COMMANDS:
        for spellings in spellings_by_flag(command):
            if not spellings & covered:
                untested[min(spellings)].append(command)
    lines = [f"{flag} ({', '.join(commands)})" for flag, commands in sorted(untested.items())]
    assert not lines, "write a test that shows the effect of:\n" + "\n".join(lines)
