"""From a Hugging Face folder and raw files to a tuned one, in one command."""

import json
import os

import pytest
import torch
import transformers

from megatron_ext import cli
from megatron_ext.features.hub import source as hub_source
from megatron_ext.preflight.planning.plan import plan
from tests.convert.tiny_models import save_model, save_tokenizer, tensors_in
from tests.features.sft.test_sft import their_loss, write_rows
from tests.harness.checking import judged
from tests.harness.runs import attempt, train
from tests.harness.tuning import tune

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|> {% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "ok?"}, {"role": "assistant", "content": "aye"}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """As in a base model, the end of a turn is not the end of a text."""
    folder = save_model("llama", tmp_path_factory.mktemp("hub") / "model", torch.bfloat16)
    tokenizer = save_tokenizer(folder)
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder.parent / "chats.json").write_text(json.dumps([{"messages": CHAT}] * 2))
    return folder


@pytest.fixture
def chats(source):
    return f"--hf-model {source} --sft --data-path {source.parent}/chats.json"


def test_one_command_gives_a_model_that_stops_where_ours_does(chats, source, tmp_path, capsys):
    quick = "--no-compile --lr 3e-2 --train-iters 25 --global-batch-size 1"
    train(f"{chats} --lora-rank 8 --save {tmp_path}/run --export-hf {tmp_path}/out", base=quick)
    assert "--hf-model sets --seq-length 64 --micro-batch-size 1" in capsys.readouterr().err
    assert {dtype for dtype, *_ in tensors_in(tmp_path / "out").values()} == {torch.bfloat16}
    assert os.environ["MEGATRON_EXT_CACHE"] not in (tmp_path / "run/config.yaml").read_text()

    cli.main(["generate", "--load", f"{tmp_path}/run", "--chat", "--prompt", "ok?", "--json"])
    (ours,) = json.loads(capsys.readouterr().out)["candidates"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    asked = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    theirs = model.generate(**asked, max_new_tokens=9)[0, asked.input_ids.shape[1] :]
    assert theirs.tolist() == ours["tokens"] == tokenizer.encode("aye<|end|>")[1:]


def test_evaluate_scores_the_answers(source, capsys):
    path = write_rows(source.parent / "pairs.jsonl", [{"q": "ok?", "a": "aye"}] * 2)
    flags = f"--data-path {path} --data-columns prompt=q response=a --json"
    cli.main(f"evaluate --hf-model {source} {flags}".split())
    found = json.loads(capsys.readouterr().out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = torch.tensor([tokenizer.encode("u:ok?<|end|> a:aye<|end|>")])
    labels = ids.where(torch.arange(14) >= 10, -100)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    assert found["tokens"] == 8
    assert found["loss"] == pytest.approx(model(ids, labels=labels).loss.item(), abs=1e-2)


def test_check_and_plan_read_no_weights(chats, source, tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRON_EXT_CACHE", str(tmp_path))
    monkeypatch.setattr(hub_source, "import_model", None)
    findings = judged(f"{chats} --lora-rank 8 --save {tmp_path}/a --export-hf {tmp_path}/b", "")
    assert findings.errors == [] and "on this GPU, --hf-model also sets --bf16." in findings.notices
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    padding = 2 * 5 * 32  # The two tables have 264 rows, not 259.
    assert plan(["--hf-model", str(source)])[0]["parameters"] == model.num_parameters() + padding


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pretrained-checkpoint x", "both name a model"),
        ("--hf-model ./nowhere", "is not a folder"),
        ("--hf-revision main", "a revision is for a model on the hub"),
        ("--tensor-model-parallel-size 0", "must be"),
        ("--export-hf out", "needs --save"),
        ("--save out/run --export-hf out", "a folder of its own"),
        ("--save run --export-hf /", "a folder of its own"),
        ("--save run --export-hf {source}", "never overwritten"),
    ],
)
def test_mistakes_show_before_the_run(flags, message, chats, source):
    assert message in " ".join(judged(f"{chats} {flags.format(source=source)}", "").errors)


def test_on_a_gpu_node_with_two_ranks(chats, tmp_path, te_ranks):
    flags = f"{chats} --no-compile --train-iters 1 --save {tmp_path}/run --export-hf {tmp_path}/out"
    first, second = te_ranks.run(2, train_with_defaults, flags)
    assert first.losses == second.losses and (tmp_path / "out/model.safetensors").exists()


def train_with_defaults(flags):
    return train(flags, base="")


def test_raw_text_trains_as_its_preprocessed_corpus_does(source, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": f"word {n} " * 9} for n in range(20)])
    tokenizer = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {source}"
    cli.main(
        f"preprocess --input {path} --output-prefix {tmp_path}/p --append-eod {tokenizer}".split()
    )
    flags = f"--hf-model {source} --no-compile --train-iters 2 --data-path"
    expected = train(f"{flags} {tmp_path}/p_text_document", base="").losses
    assert train(f"{flags} {path}", base="").losses == expected


def test_files_are_mixed_by_their_shares_of_rows(source, tmp_path):
    for name, count in (("a", 2), ("b", 6)):
        write_rows(tmp_path / name, [{"prompt": name, "response": name}] * count)
    flags = f"--hf-model {source} --sft --data-path 3 {tmp_path}/a 2 {tmp_path}/b"
    notices = " ".join(judged(flags, "").notices)
    assert f"each row of {tmp_path}/a 4.5 times" in notices and "training: 15 rows" in notices


def with_added_tokens(source, folder, replaced=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens([f"<slot{n}>" for n in range(15)], special_tokens=True)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    if replaced:
        path = folder / "tokenizer.json"
        path.write_text(path.read_text().replace('"a":', '"aa":'))
    path = write_rows(folder / "a.jsonl", [{"prompt": "ab", "response": "c<slot14>"}])
    flags = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder}"
    return tokenizer, f"--sft --data-path {path} {flags}"


@pytest.mark.parametrize("size", [1, 2])
def test_added_tokens_start_as_in_transformers(size, imported, tmp_path, ranks):
    source, base = imported("llama")
    tokenizer, flags = with_added_tokens(source, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.resize_token_embeddings(272)
    model.save_pretrained(tmp_path / "resized")
    expected = their_loss(
        tmp_path / "resized", [(tokenizer.encode("abc<slot14><eos>"), [0, 0, 0, 1, 1, 1])]
    )
    record = ranks.run(
        size, tune, base, flags, f"--tensor-model-parallel-size {size} --train-iters 1"
    )[0]
    assert record.losses[0] == pytest.approx(expected, abs=1e-3)  # Its rows have a little noise.


def test_added_tokens_under_adapters_are_checked_trained_and_exported(imported, tmp_path):
    source, _ = imported("llama")
    _, flags = with_added_tokens(source, tmp_path / "tokenizer")  # Named as the import's own is.
    flags = f"--hf-model {source} {flags} --lora-rank 2 --no-compile --train-iters 1"
    findings = judged(flags, "")
    assert not findings.errors and "15 added tokens cannot be learnt" in " ".join(findings.notices)
    train(f"{flags} --lora-modules-to-save embedding head --save {tmp_path}/run", base="")
    cli.main(["export-hf", f"{tmp_path}/run", f"{tmp_path}/out", "--verify"])
    cli.main(["export-hf", f"{tmp_path}/run", f"{tmp_path}/half", "--dtype", "float16"])
    assert tensors_in(tmp_path / "half")["lm_head.weight"][:2] == (torch.float16, (272, 32))


def test_a_run_of_one_step_trains_and_its_end_token_stops_the_export(imported, tmp_path, capsys):
    source, _ = imported("llama")
    _, flags = with_added_tokens(source, tmp_path)
    flags += f" --eod-token <slot0> --save {tmp_path}/run --export-hf {tmp_path}/out --auto-resume"
    flags = f"--hf-model {source} {flags} --train-epochs 1 --no-compile --export-dtype float32"
    assert len(train(flags, base="").losses) == 1 and "only 1 steps" in capsys.readouterr().err
    name = "model.norm.weight"
    assert tensors_in(tmp_path / "out")[name] != tensors_in(source)[name]
    assert 257 in json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]
    # Queued again on more ranks, it keeps its batches. Having ended, it leaves its export alone.
    assert judged(f"{flags} --world-size 1", "--device cpu").errors == []
    assert judged(f"{flags} --world-size 2", "").values["--global-batch-size"]["value"] == "1"


def test_ptuning_starts_from_it_too(source, tmp_path):
    (tmp_path / "a.tsv").write_text("good\t1\nbad\t0\n")
    flags = f"--hf-model {source} --classes n y --train-file {tmp_path}/a.tsv --save {tmp_path}/run"
    assert len(train(f"--task ptune {flags}", base="").losses) == 1


def test_the_main_weights_get_the_added_rows_too(imported, tmp_path):
    source, base = imported("llama")
    _, flags = with_added_tokens(source, tmp_path)
    table = tune(base, flags, "--bf16 --lr 0 --train-iters 1").weights["0.output_layer.weight"]
    assert table[-1] == pytest.approx(table[:259].mean(axis=0), abs=1e-3)


def test_another_tokenizer_altogether_is_refused(imported, tmp_path):
    source, base = imported("llama")
    _, flags = with_added_tokens(source, tmp_path, replaced=True)
    assert "Use the checkpoint's tokenizer" in attempt(tune, base, flags)


def test_a_checkpoint_finds_its_tokenizer_from_any_folder(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(source.parent)
    tokenizer = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model model"
    train(f"{tokenizer} --mock-data --train-iters 1 --eval-iters 0 --save {tmp_path}/run")
    monkeypatch.chdir(tmp_path)
    cli.main(["export-hf", "run", "out"])
    cli.main(["generate", "--load", "run", "--prompt", "a", "--max-new-tokens", "2"])
    assert (tmp_path / "out/tokenizer.json").exists() and "2 tokens in" in capsys.readouterr().err
