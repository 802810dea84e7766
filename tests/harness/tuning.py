from tests.harness.runs import train

TUNING = """
    --use-checkpoint-args --seq-length 32 --micro-batch-size 2 --global-batch-size 4 --lr 1e-2
    --train-iters 3 --lr-decay-style constant --hidden-dropout 0 --attention-dropout 0 --no-compile
    --eval-iters 0 --num-workers 0 --split 100,0,0
"""


def tune(base, *flags, **hooks):
    return train(f"--pretrained-checkpoint {base}", *flags, base=TUNING, **hooks)
