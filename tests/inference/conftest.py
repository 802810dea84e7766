import pytest

from tests.harness.runs import DEEPSEEK, GPT2, LLAMA, train

MODELS = {
    "gpt2": GPT2,
    "llama": f"{LLAMA} --mtp-num-layers 3 --mtp-use-repeated-layer",
    "deepseek": DEEPSEEK,
    "window": f"{LLAMA} --window-size 5,0 --window-attn-skip-freq 2 --rotary-percent 0.5",
    "sinks": f"{LLAMA} --window-size 5,0 --softmax-type learnable --position-embedding-type yarn "
    "--rotary-scaling-factor 4 --qk-layernorm --add-qkv-bias --no-rope-freq 2",
    "unusual": "--position-embedding-type rope --rotary-interleaved --attention-output-gate "
    "--apply-layernorm-1p --no-bias-gelu-fusion",
    "scaled": f"{LLAMA} --use-mup --mup-base-hidden-size 8 --mup-embedding-mult 10",
}


@pytest.fixture(scope="session")
def checkpoint(corpus, tmp_path_factory):
    """The folder of a tiny trained model, by its name."""
    root = tmp_path_factory.mktemp("checkpoints")

    def folder(name):
        if not (root / name).exists():
            steps = "--train-iters 2 --global-batch-size 2 --no-save-optim --eval-iters 0"
            train(MODELS[name], steps, f"--data-path {corpus} --save {root / name}")
        return root / name

    return folder
