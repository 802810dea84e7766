"""Train a GPT: `torchrun --nproc-per-node N pretrain_gpt.py FLAGS`, or `python` for one process."""

from megatron_ext import pretrain

if __name__ == "__main__":
    pretrain()
