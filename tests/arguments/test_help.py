import re

import pytest

from megatron_ext.arguments import help as help_text
from megatron_ext.arguments.parser import build_parser
from megatron_ext.cli import main


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(words):
        with pytest.raises(SystemExit) as stop:
            main(words.split())
        assert stop.value.code == 0
        return capsys.readouterr().out

    return run


def flags_in(text):
    return set(re.findall(r"(?:^  |, )(--[\w-]+)", text, re.MULTILINE))


def test_the_common_flags_exist_and_are_few(shown):
    text = shown("train --help")
    common = {f"--{name}" for names in help_text._COMMON.values() for name in names.split()}
    assert common | {"--lora-rank"} <= flags_in(text)
    assert len(text.splitlines()) < 150 and "--help all" in text


def test_all_shows_every_flag(shown):
    listed = [each for each in build_parser()._actions if each.help != "==SUPPRESS=="]
    flags = {flag for each in listed for flag in each.option_strings if flag.startswith("--")}
    assert flags <= flags_in(shown("train --help all"))


def test_a_word_shows_the_flags_about_it(shown, refusal):
    found = flags_in(shown("train -h Moe_Router"))
    named = {flag for flag in build_parser()._option_string_actions if "moe-router" in flag}
    assert named <= found and "--lr" not in found
    assert "--top-p" in flags_in(shown("generate --help top"))
    assert "Did you mean router?" in refusal("train --help ruoter")


@pytest.mark.parametrize(
    ("command", "own"),
    [("check", "--print-config"), ("plan", "--search"), ("rehearse", "--max-processes")],
)
def test_a_sub_command_adds_its_own_and_runs_no_script(command, own, shown):
    text = shown(f"{command} --script absent.sh --help")
    assert {own, "--script", "--lr"} <= flags_in(text) and "--moe-router-topk" not in flags_in(text)
    assert "other lines do run" in " ".join(text.split())


def test_a_tasks_own_flags_are_shown(shown):
    assert "--classes" in flags_in(shown("ptune --help"))
