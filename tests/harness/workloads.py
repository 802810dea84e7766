"""Each feature as a small job that gives numbers, which must be the same on any machine.

`prepare` makes their inputs on a CPU. The tests run them on Transformer Engine, and
`scripts/gpu_check.sh` on a GPU.
"""

import json
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from megatron_ext.cli import main
from tests.harness.corpora import write_corpus
from tests.harness.ranks import dist_url
from tests.harness.runs import train
from tests.harness.tuning import tune

TOKENS = torch.randint(250, (2, 24), generator=torch.Generator().manual_seed(0))
LORA = "--lora-rank 4 --lora-alpha 6"
RETRO = """
    --retro-add-retriever --retro-chunk-length 8 --retro-encoder-layers 1 --mock-data
    --retro-encoder-hidden-dropout 0 --retro-encoder-attention-dropout 0
"""
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def prepare(inputs):
    from tests.convert.tiny_models import save_model, save_tokenizer

    write_corpus(inputs / "corpus")
    for name, case in {"llama": "llama", "gpt2": "gpt2", "deepseek": "deepseek-v3-mtp"}.items():
        save_tokenizer(source := save_model(case, inputs / f"{name}-hf"))
        main(["import-hf", str(source), str(inputs / name)])
    pairs = [{"prompt": "q" * (n % 5 + 1), "response": f"{n} yes"} for n in range(40)]
    (inputs / "chats.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    (inputs / "template").write_text(_TEMPLATE)
    (inputs / "rows.tsv").write_text("".join(f"{'xy'[n % 2] * n}\t{n % 2}\n" for n in range(1, 9)))
    (inputs / "prompts.txt").write_text("one\nand another\n")
    # A GPU draws other random weights than a CPU, so these start from checkpoints too.
    train(RETRO, f"--train-iters 1 --save {inputs}/retro")
    _printed(f"{_ptune(inputs)} --train-iters 1 --save {inputs}/classifier")


def _printed(words):
    with redirect_stdout(output := StringIO()):
        main([*words.split(), f"--dist-url={dist_url()}"])
    return output.getvalue()


def _numbers(record):
    return record.losses + record.gradient_norms


def _data(inputs):
    return f"--data-path {inputs}/corpus"


def _evaluated(inputs, flags):
    report = _printed(f"evaluate --json {_data(inputs)} --max-tokens 256 {flags}")
    return [json.loads(report)["loss"]]


def _exported_logits(run, scratch, *flags):
    """A few of those that transformers gives the export."""
    import transformers

    main(["export-hf", str(run), f"{scratch}/export", *flags])
    model = transformers.AutoModelForCausalLM.from_pretrained(f"{scratch}/export")
    return model(TOKENS).logits[:, -1, :4].flatten().tolist()


def _ptune(inputs):
    files = f"--train-file {inputs}/rows.tsv --valid-file {inputs}/rows.tsv --classes no yes"
    return f"ptune {files} --load {inputs}/gpt2 --micro-batch-size 4 --no-compile --num-workers 0"


def import_train_export(inputs, scratch):
    record = tune(inputs / "gpt2", _data(inputs), f"--lr 1e-3 --save {scratch}/run")
    return _numbers(record) + _exported_logits(scratch / "run", scratch)


def deepseek_import_train_export(inputs, scratch):
    flags = f"--lr 1e-3 --no-rope-fusion --save {scratch}/run"
    record = tune(inputs / "deepseek", _data(inputs), flags)
    return _numbers(record) + _exported_logits(scratch / "run", scratch)


def lora(inputs, scratch):
    flags = f"{_data(inputs)} {LORA} --use-distributed-optimizer --lr 1e-3"
    whole = tune(inputs / "llama", flags, f"--save {scratch}/run --save-interval 2")
    rest = tune(inputs / "llama", flags, f"--load {scratch}/run --ckpt-step 2")
    merged = _evaluated(inputs, f"--load {scratch}/run")
    return _numbers(whole) + _numbers(rest) + merged + _exported_logits(scratch / "run", scratch)


def sft(inputs, scratch):
    flags = f"--sft --data-path {inputs}/chats.jsonl --chat-template {inputs}/template --lr 1e-3"
    packed = tune(inputs / "llama", flags)
    adapted = tune(inputs / "gpt2", flags, LORA, "--no-sft-packing")
    return _numbers(packed) + _numbers(adapted)


def ema(inputs, scratch):
    flags = f"{_data(inputs)} --ema-decay 0.5 --use-distributed-optimizer --lr 1e-3"
    tune(inputs / "llama", flags, f"--save {scratch}/a --save-interval 2")
    tune(inputs / "llama", flags, f"--load {scratch}/a --ckpt-step 2 --save {scratch}/b")
    return _evaluated(inputs, f"--load {scratch}/b --use-ema")


def distillation(inputs, scratch):
    data = f"{_data(inputs)} --lr 1e-3"
    teach = f"--logits-save-dir {scratch} --logits-save-top-k 8 --logits-save-dtype fp32"
    tune(inputs / "llama", data, teach, "--freeze-all-layers")
    return _numbers(tune(inputs / "gpt2", data, f"--logits-load-dir {scratch}"))


def retro(inputs, scratch):
    flags = f"{RETRO} --pretrained-checkpoint {inputs}/retro --train-iters 3"
    whole = train(flags, f"--save {scratch} --save-interval 2")
    rest = train(flags, f"--load {scratch} --ckpt-step 2")
    # Fitted to a GPT, it starts as that GPT.
    fitted = tune(inputs / "llama", RETRO, "--retro-freeze-base --train-iters 1")
    return _numbers(whole) + _numbers(rest) + fitted.losses


def p_tuning(inputs, scratch):
    longer = "--train-iters 3 --override-opt-param-scheduler --prompt-encoder-dropout 0"
    _printed(f"{_ptune(inputs)} {longer} --load {inputs}/classifier --save {scratch}")
    found = json.loads(_printed(f"classify --load {scratch} --json --text xx"))
    return list(found["probabilities"].values())


def generation(inputs, scratch):
    numbers = []
    for model, flags in [("llama", ""), ("llama", "--num-beams 3"), ("deepseek", "--speculative")]:
        prompts = f"--prompts-file {inputs}/prompts.txt --max-new-tokens 8"
        for line in _printed(f"generate --load {inputs}/{model} {prompts} {flags}").splitlines():
            numbers += json.loads(line)["candidates"][0]["tokens"]
    return numbers


def evaluation(inputs, scratch):
    return _evaluated(inputs, f"--load {inputs}/llama") + _evaluated(
        inputs, f"--load {inputs}/gpt2"
    )


def clamps_and_quantize(inputs, scratch):
    clamps = "--clamp-qkv-input 1.5 --clamp-fc2-input 0.9 --clamp-fc1-weight 0.3 --lr 1e-3"
    record = tune(inputs / "llama", _data(inputs), clamps)
    # Nothing that a device has computed is rounded here, since its last bit could tip a value.
    data = f"--calibration-data {inputs}/corpus --calibration-samples 2 --max-tokens 128"
    flags = f"--scheme w8a16 --no-smoothing {data} --output {scratch}/int8 --json"
    report = json.loads(_printed(f"quantize --load {inputs}/llama {flags}"))
    return [*_numbers(record), report["perplexity_before"], report["perplexity_after"]]


WORKLOADS = [
    import_train_export,
    evaluation,
    generation,
    sft,
    lora,
    ema,
    deepseek_import_train_export,
    distillation,
    retro,
    p_tuning,
    clamps_and_quantize,
]


def numbers_of(workload, inputs):
    with TemporaryDirectory() as scratch:
        return workload(inputs, Path(scratch))


def largest_gap(numbers, reference):
    """Relative, but for numbers below 1."""
    assert reference
    gaps = (abs(a - b) / max(1, abs(b)) for a, b in zip(numbers, reference, strict=True))
    return max(float("inf") if gap != gap else gap for gap in gaps)
