"""The models that are timed, and who is timed on each."""

from dataclasses import dataclass, replace
from pathlib import Path

BALANCING = 0.01


@dataclass(frozen=True)
class Side:
    name: str
    flags: str | None = None
    """Added to the shape's Megatron flags. Without them, `library` runs the same model."""
    library: str | None = None
    """The module that it needs."""
    has_fp32_weights: bool = True
    compiles: bool = True


OURS = Side("torch", "--transformer-impl torch")
LOCAL = Side("local", "--transformer-impl local")
PLAIN = Side("torch, --no-gpu-kernels", f"{OURS.flags} --no-gpu-kernels")
FP8 = Side("torch, FP8", f"{OURS.flags} --fp8-format hybrid --fp8-recipe tensorwise")
TRANSFORMERS = Side("transformers, compiled", library="transformers", has_fp32_weights=False)
EAGER_TRANSFORMERS = replace(TRANSFORMERS, name="transformers", compiles=False)
TRL = Side("TRL's SFTTrainer", library="trl", has_fp32_weights=False, compiles=False)
TORCHTITAN = Side("torchtitan", library="torchtitan")
TORCHTITAN_BF16 = Side("torchtitan, pure bf16", library="torchtitan", has_fp32_weights=False)
TRANSFORMER_ENGINE = Side(
    "transformer_engine", "--transformer-impl transformer_engine", "transformer_engine"
)
FLUX = Side("flux", f"{OURS.flags} --parallel-linear-impl flux", "flux")
LIGHTOP = Side("lightop", f"{OURS.flags} --normalization LightopRMSNorm", "lightop")


@dataclass(frozen=True)
class Shape:
    """A Llama-style model, with a tied vocabulary and no dropout."""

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
    experts: int = 0
    experts_per_token: int = 0
    """They share `ffn`, so that a token costs what it does in the dense model."""
    is_sft: bool = False
    precision: str = "bf16"
    extra_flags: str = ""
    vendors: tuple[Side, ...] = (TRANSFORMER_ENGINE, LIGHTOP)
    """More sides on a GPU, each where its library is installed."""

    def megatron_flags(self, conversations: Path | None = None) -> list[str]:
        flags = f"""
            --num-layers {self.layers} --hidden-size {self.hidden} --ffn-hidden-size {self.ffn}
            --num-attention-heads {self.heads} --swiglu --normalization RMSNorm
            --position-embedding-type rope --disable-bias-linear --hidden-dropout 0
            --attention-dropout 0 --seq-length {self.sequence} --lr 1e-4
            --max-position-embeddings {self.sequence} --micro-batch-size {self.micro_batch}
            --global-batch-size {self.global_batch} --eval-iters 0 {self.extra_flags}
        """
        if self.precision == "bf16":
            flags += " --bf16"
        if self.groups < self.heads:
            flags += f" --group-query-attention --num-query-groups {self.groups}"
        if self.experts:
            flags += f" --num-experts {self.experts} --moe-router-topk {self.experts_per_token}"
            flags += f" --moe-ffn-hidden-size {self.ffn // self.experts_per_token}"
            flags += f" --moe-aux-loss-coeff {BALANCING}"
        if self.is_sft:
            flags += f" --sft --data-path {conversations}/chats.jsonl --split 100,0,0"
            flags += f" --tokenizer-type HuggingFaceTokenizer --tokenizer-model {conversations}"
        else:
            flags += f" --mock-data --tokenizer-type NullTokenizer --vocab-size {self.vocabulary}"
        return flags.split()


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
    "sft": Shape((OURS, TRL), is_sft=True),
    "moe": Shape((OURS, TRANSFORMERS, EAGER_TRANSFORMERS), experts=16, experts_per_token=4),
    "deepseek": Shape(_DEEPSEEK_SIDES, global_batch=2, extra_flags=_DEEPSEEK),
    "overlap": Shape(
        tuple(_LINEARS),
        vocabulary=256,
        processes=2,
        extra_flags="--tensor-model-parallel-size 2 --sequence-parallel",
        vendors=(TRANSFORMER_ENGINE, FLUX),
    ),
}

# For scripts/gpu_check.sh. The toy is what a CPU rehearses it with.
_LLAMA_1B = Shape(
    (OURS, PLAIN, FP8, LOCAL, TRANSFORMERS),
    layers=16,
    hidden=2048,
    ffn=8192,
    heads=32,
    vocabulary=128256,
    sequence=2048,
    global_batch=16,
    vendors=(TORCHTITAN, TORCHTITAN_BF16, TRANSFORMER_ENGINE),
)
_LLAMA_8B_LAYERS = replace(
    _LLAMA_1B,
    sides=(OURS, PLAIN, FP8),
    layers=4,
    hidden=4096,
    ffn=14336,
    vocabulary=32000,
    sequence=8192,
    micro_batch=1,
    global_batch=8,
)
_VARIANT = replace(_LLAMA_8B_LAYERS, sides=(OURS, PLAIN), vendors=(TRANSFORMER_ENGINE,))
_QWEN3_EXPERTS = """
    --kv-channels 128 --qk-layernorm --num-experts 128 --moe-router-topk 8
    --moe-ffn-hidden-size 768 --moe-aux-loss-coeff 0.001 --moe-router-force-load-balancing
"""
GPU_SHAPES = {
    "llama-1b": _LLAMA_1B,
    "llama-8b": _LLAMA_8B_LAYERS,
    "documents": replace(_VARIANT, extra_flags="--reset-attention-mask"),
    "window": replace(_VARIANT, extra_flags="--window-size 4096,0"),
    "softcap": replace(_VARIANT, extra_flags="--attn-logit-softcapping 50"),
    "experts": replace(_VARIANT, layers=2, hidden=2048, groups=4, extra_flags=_QWEN3_EXPERTS),
    "toy": Shape(layers=1, hidden=64, ffn=64, groups=2, vocabulary=256, sequence=32, vendors=()),
}
ALL_SHAPES = SHAPES | GPU_SHAPES
