"""`megatron-ext check`, in this process."""

import shlex

from megatron_ext.preflight.check import check

SOUND = """
    --num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --micro-batch-size 2
    --max-position-embeddings 32 --train-iters 10 --lr 1e-3 --tokenizer-type NullTokenizer
    --vocab-size 256 --mock-data --skip-files
"""


def judged(flags, base=SOUND):
    return check(shlex.split(f"{base} {flags}"))
