"""The models that are timed, and who is timed on each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Side:
    name: str
    flags: str | None
    """Added to the shape's Megatron flags. `None` runs the same model in transformers."""


OURS = Side("torch", "--transformer-impl torch")
LOCAL = Side("local", "--transformer-impl local")
TRANSFORMERS = Side("transformers, compiled", None)
TRANSFORMER_ENGINE = Side("transformer_engine", "--transformer-impl transformer_engine")


@dataclass(frozen=True)
class Shape:
    """A Llama-style model in bf16, with a tied vocabulary and no dropout."""

    sides: tuple[Side, ...] = (OURS, LOCAL, TRANSFORMERS)
    """The first is the one that the others are compared with."""
    layers: int = 4
    hidden: int = 512
    ffn: int = 1408
    heads: int = 8
    vocabulary: int = 32000
    sequence: int = 1024
    micro_batch: int = 2
    global_batch: int = 4
    processes: int = 1
    extra_flags: str = ""

    def megatron_flags(self) -> list[str]:
        return f"""
            --num-layers {self.layers} --hidden-size {self.hidden} --ffn-hidden-size {self.ffn}
            --num-attention-heads {self.heads} --swiglu --normalization RMSNorm
            --position-embedding-type rope --disable-bias-linear --hidden-dropout 0
            --attention-dropout 0 --seq-length {self.sequence} --bf16 --lr 1e-4
            --max-position-embeddings {self.sequence} --micro-batch-size {self.micro_batch}
            --global-batch-size {self.global_batch} --mock-data --tokenizer-type NullTokenizer
            --vocab-size {self.vocabulary} --eval-iters 0 {self.extra_flags}
        """.split()


SHAPES = {
    "standard": Shape(),
    "long": Shape(vocabulary=256, sequence=4096, micro_batch=1, global_batch=1),
}
