"""The parity matrix: each layout against one process. The tests and gpu_check.sh both run it."""

from dataclasses import dataclass

from tests.harness.runs import (
    DEEPSEEK,
    EXPERTS,
    GPT2,
    LATENT,
    LLAMA,
    largest_difference,
    train,
    train_compiled,
)

TOLERANCE = 1e-4

TP = "--tensor-model-parallel-size 2"
SP = f"{TP} --sequence-parallel"
PP = "--pipeline-model-parallel-size 2"
CP = "--context-parallel-size 2"
SHARDED = "--use-distributed-optimizer"
FULL_RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"

# Each is a kernel or a branch of one.
FEATURES = {
    "gpt2": GPT2,
    "llama": LLAMA,
    "qk-norm": f"{LLAMA} --qk-layernorm --add-qkv-bias",
    "qk-l2-norm": f"{LLAMA} --qk-l2-norm --attention-output-gate --num-experts 2",
    "window": f"{LLAMA} --window-size 5,0 --window-attn-skip-freq 2",
    "rope-scaling": f"{LLAMA} --use-rope-scaling --rotary-percent 0.5 --rotary-interleaved",
    "yarn": f"{LLAMA} --position-embedding-type yarn --rotary-scaling-factor 4",
    "softcap-and-sinks": f"{LLAMA} --attn-logit-softcapping 2 --softmax-type learnable",
    "off-by-one": "--softmax-type off-by-one --squared-relu --no-bias-gelu-fusion",
    "documents": f"{LLAMA} --reset-attention-mask --reset-position-ids --eod-mask-loss",
    "documents-in-window": f"{GPT2} --reset-attention-mask --window-size 5,0",
    "mup": f"{LLAMA} --use-mup --mup-base-hidden-size 16",
    "moe": f"{LLAMA} --num-experts 4 --moe-aux-loss-coeff 0.01 --moe-layer-freq 2 "
    "--moe-shared-expert-intermediate-size 32",
}

MODELS = {
    "dense": LLAMA,
    "deepseek": DEEPSEEK,
    "gpt2": GPT2,
    "moe": f"{LLAMA} {EXPERTS} --qk-layernorm",
    # MoE needs sequence parallelism under TP, so this model stands in for TP without it.
    "latent": f"{LATENT} --mtp-num-layers 1",
    "latent-lite": LATENT.replace("--q-lora-rank 16", ""),
    "tied-mtp": "--position-embedding-type rope --num-nextn-predict-layers 1",
    "shared-mtp": "--position-embedding-type rope --mtp-num-layers 1",
    # Per-token averaging makes the loss independent of how a mask falls among the ranks.
    "packed-mtp": f"{LLAMA} --mtp-num-layers 2 --dataloader-inter-document-masking "
    "--eod-mask-loss --calculate-per-token-loss",
    "window": f"{LLAMA} --window-size 9,0 --reset-attention-mask --softmax-type learnable",
}


@dataclass(frozen=True)
class Case:
    model: str
    layout: str
    processes: int
    flags: str

    def __str__(self):
        return f"{self.model}, {self.layout}"


def _cases(models, *layouts):
    return [Case(model, *layout) for model in models.split() for layout in layouts]


_ALONE = ("one rank", 1, "")
_EP = ("EP 2", 2, "--expert-model-parallel-size 2")
_SHARDED = ("DP 2, distributed optimizer", 2, SHARDED)
_SP = ("TP 2 + SP", 2, SP)
_OVERLAP = ("TP 2 + SP + overlap", 2, f"{SP} --parallel-linear-impl overlap")
_PP = ("PP 2", 2, PP)
_VIRTUAL = ("virtual PP", 2, f"{PP} --num-layers-per-virtual-pipeline-stage 1")
_GATHER = ("CP 2, all-gather", 2, f"{CP} --cp-comm-type all_gather")
_TRADE = ("CP 2, all-to-all", 2, f"{CP} --cp-comm-type a2a")
_OVERLAPPED_DP = ("DP 2, overlapped", 2, f"{SHARDED} --overlap-grad-reduce --overlap-param-gather")

CASES = [
    *_cases("dense gpt2 latent latent-lite", ("TP 2", 2, TP)),
    *_cases(
        "dense deepseek",
        _SP,
        _OVERLAP,
        _PP,
        _VIRTUAL,
        _GATHER,
        _TRADE,
        _SHARDED,
        _OVERLAPPED_DP,
        ("TP 2 x PP 2", 4, f"{SP} {PP}"),
    ),
    *_cases("deepseek", _EP),
    *_cases("deepseek", ("EP 2 x TP 2", 4, f"{SP} --expert-model-parallel-size 2")),
    *_cases("gpt2", _OVERLAP, _PP, _GATHER),
    *_cases("dense", ("TP 4 + SP + overlap", 4, f"{_OVERLAP[2]} --tensor-model-parallel-size 4")),
    *_cases("dense", ("CP 4, all-to-all", 4, f"{_TRADE[2]} --context-parallel-size 4")),
    *_cases("packed-mtp window", _SP, _PP, _GATHER, _TRADE),
    *_cases("tied-mtp shared-mtp", ("PP 2 x DP 2, overlapped", 4, f"{PP} {_OVERLAPPED_DP[2]}")),
    *_cases(
        "latent tied-mtp",
        (
            "MTP on its own stage",
            3,
            "--pipeline-model-parallel-size 3 --pipeline-model-parallel-layout Ett|ttm|L",
        ),
    ),
]


# Transformer Engine against one process of our kernels. Its unfused attention has no CP.
TE_CASES = [
    *_cases("dense moe deepseek", _ALONE, _SP, _PP, _SHARDED),
    *_cases("moe deepseek", _EP),
    *_cases("gpt2 latent latent-lite", _ALONE, ("TP 2", 2, TP)),
    *_cases("dense", _OVERLAP, _OVERLAPPED_DP),
    *_cases("shared-mtp", _PP),
    *_cases("packed-mtp window", _ALONE, _SP, _PP),
    *_cases("packed-mtp", _VIRTUAL),
]


class Matrix:
    """Keeps each model's starting checkpoint and single-process run."""

    def __init__(self, ranks, corpus, folder, flags=""):
        self.ranks, self.folder = ranks, folder
        # No padding of the vocabulary, which would differ with TP.
        self.flags = f"--data-path {corpus} --make-vocab-size-divisible-by 8 {flags}"
        # A wrong gradient shows in the second step, and a wrong optimizer state in the third.
        self.flags += " --train-iters 3"
        self.references = {}

    def start(self, model):
        return f"{MODELS[model]} {self.flags} --load {self.folder}/{model} --finetune"

    def reference(self, model):
        if model not in self.references:
            save = f"--train-iters 1 --save {self.folder}/{model}"
            self.ranks.run(1, train, MODELS[model], self.flags, save)
            (self.references[model],) = self.ranks.run(1, train, self.start(model))
        return self.references[model]

    def difference(self, case, flags="", compiled=False, ranks=None):
        """`ranks` run the case, if they are to be others than those that made the reference."""
        reference, ranks = self.reference(case.model), ranks or self.ranks
        run = train_compiled if compiled else train
        records = ranks.run(case.processes, run, self.start(case.model), case.flags, flags)
        return largest_difference(records[-1], reference)
