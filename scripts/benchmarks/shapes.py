"""The models that are timed, and who is timed on each."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Side:
    name: str
    flags: str | None
    """Added to the shape's Megatron flags. `None` runs the same model in transformers."""


OURS = Side("torch", "--transformer-impl torch")
LOCAL = Side("local", "--transformer-impl local")
TRANSFORMERS = Side("transformers, compiled", None)
TRANSFORMER_ENGINE = Side("transformer_engine", "--transformer-impl transformer_engine")
FLUX = Side("flux", "--transformer-impl torch --parallel-linear-impl flux")
LIGHTOP = Side("lightop", "--transformer-impl torch --normalization LightopRMSNorm")


@dataclass(frozen=True)
class Shape:
    """A Llama-style model in bf16, with a tied vocabulary and no dropout."""

    sides: tuple[Side, ...] = (OURS, LOCAL, TRANSFORMERS)
    """The first is the one that the others are compared with."""
    layers: int = 4
    hidden: int = 512
    ffn: int = 1408
    heads: int = 8
    groups: int = 8
    """Of heads that share their keys."""
    vocabulary: int = 32000
    sequence: int = 1024
    micro_batch: int = 2
    global_batch: int = 4
    processes: int = 1
    extra_flags: str = ""
    vendors: tuple[Side, ...] = (TRANSFORMER_ENGINE, LIGHTOP)
    """More sides on a GPU, each where the module of its name is installed."""

    def megatron_flags(self) -> list[str]:
        grouped = f"--group-query-attention --num-query-groups {self.groups}"
        return f"""
            --num-layers {self.layers} --hidden-size {self.hidden} --ffn-hidden-size {self.ffn}
            --num-attention-heads {self.heads} --swiglu --normalization RMSNorm
            --position-embedding-type rope --disable-bias-linear --hidden-dropout 0
            --attention-dropout 0 --seq-length {self.sequence} --bf16 --lr 1e-4
            --max-position-embeddings {self.sequence} --micro-batch-size {self.micro_batch}
            --global-batch-size {self.global_batch} --mock-data --tokenizer-type NullTokenizer
            --vocab-size {self.vocabulary} --eval-iters 0 {self.extra_flags}
            {grouped if self.groups < self.heads else ""}
        """.split()


_DEEPSEEK = """
    --multi-latent-attention --q-lora-rank 192 --kv-lora-rank 128 --qk-head-dim 64 --qk-layernorm
    --qk-pos-emb-head-dim 32 --v-head-dim 64 --num-experts 8 --moe-router-topk 2
    --moe-layer-freq [0,1,1,1] --moe-ffn-hidden-size 352 --moe-shared-expert-intermediate-size 352
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --mtp-num-layers 1
"""
# `local` has no latent attention, so the same kernels, uncompiled, are the comparison.
_DEEPSEEK_SIDES = (
    OURS,
    *(
        Side(flag, f"{OURS.flags} {flag}")
        for flag in ("--no-compile", "--recompute-mtp-norm", "--recompute-mtp-layer")
    ),
)
_LINEARS = [
    Side(name, f"{OURS.flags} --parallel-linear-impl {name}") for name in ("overlap", "megatron")
]

SHAPES = {
    "standard": Shape(),
    "long": Shape(vocabulary=256, sequence=4096, micro_batch=1, global_batch=1),
    "deepseek": Shape(_DEEPSEEK_SIDES, global_batch=2, extra_flags=_DEEPSEEK),
    "overlap": Shape(
        tuple(_LINEARS),
        vocabulary=256,
        processes=2,
        extra_flags="--tensor-model-parallel-size 2 --sequence-parallel",
        vendors=(TRANSFORMER_ENGINE, FLUX),
    ),
}

# For scripts/gpu_check.sh: Llama 3.2 1B, and a toy with which a CPU rehearses it.
_ON_ONE_GPU = Shape(vendors=(TRANSFORMER_ENGINE,))
GPU_SHAPES = {
    "llama-1b": replace(
        _ON_ONE_GPU,
        layers=16,
        hidden=2048,
        ffn=8192,
        heads=32,
        vocabulary=128256,
        sequence=2048,
        global_batch=16,
    ),
    "toy": replace(_ON_ONE_GPU, layers=1, hidden=64, ffn=64, groups=2, vocabulary=256, sequence=32),
}
ALL_SHAPES = SHAPES | GPU_SHAPES
