"""Train a GPT: `torchrun --nproc-per-node N pretrain_gpt.py FLAGS`, or `python` for one process."""

import sys

from megatron_ext.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
