"""Every command in the manual still parses, and every link still leads somewhere."""

import re
import shlex
import subprocess

import pytest

from megatron_ext.arguments import parsing
from megatron_ext.arguments.sub_commands import as_sub_command
from megatron_ext.cli import COMMANDS, main
from megatron_ext.preflight.check import CheckOptions
from megatron_ext.preflight.planning.plan import PlanOptions
from megatron_ext.preflight.rehearse import RehearseOptions
from megatron_ext.preflight.script.expansion import expanded
from tests.harness.docs import PAGES, bash_blocks, command_lines
from tests.harness.plugins import forget_plugins
from tests.harness.processes import ROOT

_OURS = re.compile(r"(?:megatron-ext|-m megatron_ext|-m tests.te_on_cpu) ([a-z-]+)(?= |$)(.*)")
_TRAINING_SCRIPT = re.compile(r"pretrain_gpt\.py (.*)")
_TAKE_A_RUNS_FLAGS = {
    "train": [],
    "ptune": [],
    "check": [CheckOptions],
    "plan": [PlanOptions],
    "rehearse": [RehearseOptions],
}


def calls_in(page):
    for line in command_lines(page):
        if found := _OURS.search(line):
            yield found.groups()
        elif found := _TRAINING_SCRIPT.search(line):
            yield "train", found[1]


CALLS = [
    pytest.param(*call, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, call in enumerate(calls_in(page))
]


class Parsed(Exception):
    pass


def test_each_sub_command_has_an_example():
    assert {call.values[0] for call in CALLS} == COMMANDS.keys()


@pytest.mark.parametrize(("name", "flags"), CALLS)
def test_a_command_parses(name, flags, monkeypatch, request):
    request.addfinalizer(forget_plugins)
    monkeypatch.chdir(ROOT)
    flags = re.sub(r"--config \S+\.yaml|FLAGS|--world-size N", "", flags)
    words = shlex.split(flags, comments=True)
    if name in _TAKE_A_RUNS_FLAGS:
        provider = as_sub_command(name, "", *_TAKE_A_RUNS_FLAGS[name])
        with expanded(words) as words:
            data = [] if "--data-path" in words else ["--mock-data"]  # A recipe asks for some.
            assert parsing.read_command(words + data, provider).problems == []
        return

    def parse_and_stop(command, *arguments):
        parse(command, *arguments)
        command.check_own_ranges()
        raise Parsed(command.problems)

    parse = parsing._parse
    monkeypatch.setattr(parsing, "_parse", parse_and_stop)
    with pytest.raises(Parsed) as parsed:
        main([name, *words])
    assert parsed.value.args == ([],)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_blocks_are_bash_and_scripts_have_their_flags(page):
    text = "\n".join(bash_blocks(page))
    assert subprocess.run(["bash", "-n"], input=text, text=True).returncode == 0
    for line in command_lines(page):
        assert all((ROOT / path).exists() for path in re.findall(r"(?:scripts|docs)/[\w/.]+", line))
        if found := re.search(r"python (scripts/\S+)(.*)", line):
            source = (ROOT / found[1]).read_text()
            unknown = [flag for flag in re.findall(r"--[\w-]+", found[2]) if flag not in source]
            assert not unknown or "parse_known_args" in source  # Such a script hands them to a run.


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links_resolve_and_the_readme_leads_to_every_page():
    broken, from_readme = [], set()
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
            if page == PAGES[0]:
                from_readme.add(target)
    assert broken == [] and set(PAGES[1:]) <= from_readme
