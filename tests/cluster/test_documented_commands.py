"""Every training command in the docs passes `check` for a cluster, with small files to open."""

import re
import shlex
import shutil

import pytest

from megatron_ext.cli import main
from megatron_ext.preflight.check import check
from tests.convert.tiny_models import save_tokenizer
from tests.harness.corpora import write_corpus
from tests.harness.docs import PAGES, command_lines
from tests.harness.plugins import forget_plugins
from tests.harness.processes import ROOT

# What comes before a command's flags. The launchers take a recipe first.
_STARTS = re.compile(
    r"(?:megatron-ext (?:train|check|rehearse)|megatron_ext train|pretrain_gpt\.py)\s(?P<flags>.*)"
    r"|launch/\S+ (?:--.*? -- |(?:--\S+ \S+ +)*)(?P<recipe>[a-z].*)"
)
_YOUR_FLAGS = "--config llama3-8b --data-path corpus_text_document"


def commands_in(page):
    for line in command_lines(page):
        if found := _STARTS.search(line):
            yield found["flags"] or f"--config {found['recipe']}"


# A walk-through's commands need the files of the steps before. scripts/checks runs those whole.
COMMANDS = [
    pytest.param(flags, id=f"{page.stem}-{number}")
    for page in PAGES
    if not page.name.startswith(("walkthrough", "CONTRIBUTING"))
    for number, flags in enumerate(commands_in(page))
]


def test_the_commands_are_found():
    text = " ".join(each.values[0] for each in COMMANDS)
    assert text.count("--sft ") >= 2 and text.count("--config llama3-8b") >= 5
    assert "--logits-load-dir" in text and "retro-tiny" in text


@pytest.fixture(scope="module")
def workspace(inputs, project, tmp_path_factory):
    """A small file or folder under each name that the docs use."""
    folder = tmp_path_factory.mktemp("docs")
    (folder / "data").mkdir()
    for name in ("corpus", "data/corpus", "data/web", "data/code"):
        write_corpus(folder / f"{name}_text_document", documents=20_000)
    for name in ("openai-community/gpt2", "meta-llama/Meta-Llama-3-8B"):
        save_tokenizer(folder / name)
    source = shutil.copytree(inputs / "llama-hf", folder / "source")
    shutil.copy(inputs / "template", source / "chat_template.jinja")
    config = source / "config.json"
    config.write_text(config.read_text().replace('embeddings": 64', 'embeddings": 8192'))
    main(["import-hf", str(source), f"{folder}/smol"])
    for name in ("SmolLM2-135M", "SmolLM2-135M-Instruct"):
        shutil.copytree(source, folder / "HuggingFaceTB" / name)
    shutil.copy(inputs / "chats.jsonl", folder)
    shutil.copy(inputs / "chats.jsonl", folder / "chats.json")
    (folder / "project").symlink_to(project)
    (folder / "docs").symlink_to(ROOT / "docs")
    (folder / "my-site.yaml").write_text("data_path: corpus_text_document\n")
    return folder


@pytest.mark.parametrize("flags", COMMANDS)
def test_a_command_passes_check(flags, workspace, monkeypatch, request):
    request.addfinalizer(forget_plugins)
    monkeypatch.chdir(workspace)
    yours = "--data-path corpus_text_document" if "--config" in flags else _YOUR_FLAGS
    flags = re.sub(r"FLAGS|\.\.\.", yours, flags).replace("/shared", str(workspace))
    words = shlex.split(flags.replace("--world-size N", ""), comments=True)
    if "--logits-load-dir" in words:
        (teacher,) = (each.values[0] for each in COMMANDS if "--logits-save-dir" in each.values[0])
        main(["train", *teacher.split(), "--no-compile"])
    findings = check(words)
    assert findings.errors == []
    assert "judges only ranges" not in " ".join(findings.notices)
