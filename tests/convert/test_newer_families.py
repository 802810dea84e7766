"""Each newer family in training, split, on Transformer Engine, with LoRA and in decoding."""

import functools
import json

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron_ext.cli import main
from megatron_ext.inference.loading import open_checkpoint
from tests.convert.tiny_models import NEWER_CASES, save_model, save_tokenizer
from tests.features.alignment.tiny import causal, distance, exported
from tests.harness.checking import judged
from tests.harness.recurrent_libraries import recurrent_libraries
from tests.harness.tuning import tune
from tests.inference.test_decoding import PROMPTS, tokens

# Any two fit a sample, and no three do. So each step has all four, two to a row.
CHATS = [("Hi", "go"), ("Sky", "blu"), ("Two?", "four"), ("And?", "so on,")]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
RATE = 0.1
# transformers has none of the routers' and depths' own losses.
PLAIN_SGD = f"""
    --optimizer sgd --sgd-momentum 0 --weight-decay 0 --clip-grad 0 --lr {RATE} --train-iters 2
    --seq-length 40 --micro-batch-size 1 --global-batch-size 2 --no-save-optim
    --moe-aux-loss-coeff 0 --moe-router-bias-update-rate 0 --mtp-loss-scaling-factor 0
"""
SPLIT = "--tensor-model-parallel-size 2 --sequence-parallel"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For a case: its source, its import, and the flags that fine-tune that."""
    root = tmp_path_factory.mktemp("newer")
    rows = (json.dumps({"prompt": prompt, "response": answer}) for prompt, answer in CHATS)
    (root / "chats.jsonl").write_text("\n".join(rows))
    (root / "template").write_text(TEMPLATE)
    sft = f"--sft --data-path {root}/chats.jsonl --chat-template {root}/template {PLAIN_SGD}"

    @functools.cache
    def of(case):
        # No row pads this vocabulary, which would take a share of the softmax.
        save_tokenizer(source := save_model(case, root / case, vocabulary=260))
        main(["import-hf", str(source), f"{source}-imported"])
        return source, f"{source}-imported", sft

    return of


@functools.cache
def tuned_by_transformers(source):
    model, tokenizer = causal(source), transformers.AutoTokenizer.from_pretrained(source)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(2):
        losses = []
        for prompt, answer in CHATS:
            start = len(tokenizer.encode(f"u:{prompt}<eos>a:"))
            ids = torch.tensor(tokenizer.encode(f"u:{prompt}<eos>a:{answer}<eos>"))
            logits = model(ids[None], use_cache=False).logits[0]
            losses.append(F.cross_entropy(logits[start - 1 : -1], ids[start:], reduction="none"))
        torch.cat(losses).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert distance(model, causal(source)) > 1e-2
    return model


def run(base, *flags):
    tune(base, *flags)


@pytest.mark.parametrize("case", NEWER_CASES)
def test_two_updates_give_transformers_weights_in_each_layout(
    case, folders, tmp_path, ranks, te_ranks
):
    source, base, sft = folders(case)
    runs = {"one": (ranks, 1, ""), "tp": (ranks, 2, SPLIT), "te": (te_ranks, 1, "")}
    if "experts" in (source / "config.json").read_text():
        runs["ep"] = ranks, 2, "--expert-model-parallel-size 2"
    if case == "nemotron-h":  # On Transformer Engine, Mamba needs a library that needs a GPU.
        del runs["te"]
    if case in ("gpt-oss", "olmo2"):
        runs["te-tp"] = te_ranks, 2, SPLIT
    for name, (pool, size, layout) in runs.items():
        pool.run(size, run, base, sft, layout, f"--save {tmp_path / name}")
        assert distance(exported(tmp_path / name), tuned_by_transformers(source)) < 1e-4, name


def run_with_libraries(base, *flags):
    with recurrent_libraries() as calls:
        tune(base, *flags)
    return calls


@pytest.mark.parametrize(
    ("case", "kernels", "library"),
    [
        ("qwen3-next", "transformer_engine", "fla"),  # These are upstream's own layers.
        ("qwen3-next", "torch", "fla"),
        ("nemotron-h", "torch", "mamba_ssm"),
    ],
)
def test_a_gpus_libraries_give_the_same_weights(
    case, kernels, library, folders, tmp_path, te_ranks
):
    source, base, sft = folders(case)
    flags = f"--transformer-impl {kernels} --no-gpu-kernels --save {tmp_path}/run"
    assert te_ranks.run(1, run_with_libraries, base, sft, flags) == [{library}]
    assert distance(exported(tmp_path / "run"), tuned_by_transformers(source)) < 1e-4


@pytest.mark.parametrize("case", NEWER_CASES)
def test_the_cache_gives_transformers_tokens(case, folders):
    source, base, _ = folders(case)
    theirs = causal(source)

    def generated(prompt, **options):
        settings = {"max_new_tokens": 12, "suppress_tokens": [257, 258, 259], "pad_token_id": 0}
        row = theirs.generate(torch.tensor([prompt]), **settings, **options)[0]
        return [row[len(prompt) :].tolist()]

    prompts = [*PROMPTS, [*PROMPTS[2], 5]]  # The last two share their start.
    with open_checkpoint(base) as model:
        assert model.has_cache
        expected = list(map(generated, prompts))
        limited = tokens(model, prompts, 3, [3, 12, 12, 12])
        assert limited == [[expected[0][0][:3]], *expected[1:]]
        assert tokens(model, prompts[2:]) == expected[2:]
        if model.is_recurrent:  # Beams pad their prompts, and reorder their states.
            assert tokens(model, num_beams=3) == [
                tokens(model, [p], num_beams=3)[0] for p in PROMPTS
            ]
            (beam,) = tokens(model, PROMPTS[1:2], num_beams=3, min_new_tokens=12, length_penalty=0)
            model.is_custom = True  # It then computes each token from the whole text.
            assert [beam] == tokens(
                model, PROMPTS[1:2], num_beams=3, min_new_tokens=12, length_penalty=0
            )


@pytest.mark.parametrize("case", NEWER_CASES)
def test_lora_merges_to_what_it_has_trained_and_a_plan_counts_the_weights(
    case, folders, tmp_path, capsys
):
    source, base, sft = folders(case)
    lora = f"{sft} --lora-rank 2 --lr 1"
    if "experts" in (source / "config.json").read_text():
        lora += " --lora-targets q k v o experts"
    tune(base, lora, f"--save {tmp_path}/run")
    ids = torch.tensor([PROMPTS[1]])
    merged = exported(tmp_path / "run")(ids).logits
    assert (merged - causal(source)(ids).logits).abs().max() > 1e-2
    with open_checkpoint(tmp_path / "run") as model:
        assert (model.logits(ids) - merged).abs().max() < 1e-4

    capsys.readouterr()
    main(f"plan --hf-model {source} --mock-data --train-iters 1 --json".split())
    plan = json.loads(capsys.readouterr().out)
    if "mtp" not in case:  # transformers builds no depth.
        assert plan["parameters"] - plan["padding_parameters"] == causal(source).num_parameters()


@pytest.mark.parametrize("case", ["qwen3.5", "gemma3", "phi3", "nemotron-h"])
def test_peft_runs_the_adapter(case, folders, tmp_path):
    source, base, sft = folders(case)
    tune(base, sft, f"--lora-rank 2 --lr 1 --save {tmp_path}/run")
    main(["export-hf", f"{tmp_path}/run", f"{tmp_path}/adapter", "--adapter"])
    ids = torch.tensor([PROMPTS[1]])
    expected = exported(tmp_path / "run")(ids).logits
    adapted = peft.PeftModel.from_pretrained(causal(source), tmp_path / "adapter")
    assert (adapted(ids).logits - expected).abs().max() < 1e-4
    if case == "qwen3.5":  # Its queries' rows have another order there.
        tune(base, sft, f"--lora-load {tmp_path}/adapter --lr 1e-12 --save {tmp_path}/again")
        assert (exported(tmp_path / "again")(ids).logits - expected).abs().max() < 1e-4


def test_a_longer_limit_brings_longropes_long_factors(folders):
    source, base, _ = folders("phi3")
    ids = torch.arange(130)[None]
    with open_checkpoint(base, "--max-position-embeddings=130") as model:
        assert (model.logits(ids) - causal(source)(ids).logits).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--norm-placement after", "needs --normalization RMSNorm"),
        ("--tanh-geglu --swiglu", "--swiglu"),
        ("--window-rotary-base 100", "needs --window-size"),
        ("--qk-norm-across-heads --normalization RMSNorm", "needs --qk-layernorm"),
        ("--latent-yarn-beta-fast 1", "needs --multi-latent-attention"),
        ("--longrope-lengths 8 32 --longrope-factors 1 2", "needs 16 values"),
        ("--longrope-lengths 16 64 --max-position-embeddings 16", "which brings them"),
        ("--plain-delta-norm", "needs gated delta layers"),
        ("--scale-embedding --hybrid-layer-pattern *-*-", "--hybrid-layer-pattern"),
        ("--attention-scale-channels 9 --use-mup", "--use-mup"),
    ],
)
def test_a_variant_that_would_do_nothing_or_harm_is_refused(flags, words):
    assert words in " ".join(judged(flags).errors)
