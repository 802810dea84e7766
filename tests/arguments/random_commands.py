"""Random commands that upstream's own parser and validation accept."""

import argparse
import contextlib
import copy
import functools
import io
import os
import warnings

from megatron.training import argument_utils, arguments

from megatron_ext.compat.assumed import assumed_libraries
from megatron_ext.compat.cpu import cpu_layer
from megatron_ext.preflight.cluster import outside_any_job

WORLD_SIZE = 8
_COMMON = """
    --num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --micro-batch-size 2
    --max-position-embeddings 32 --train-iters 100 --lr 1e-3 --tokenizer-type NullTokenizer
    --vocab-size 256 --data-path corpus
"""
_LLAMA = "--bf16 --swiglu --disable-bias-linear --position-embedding-type rope"
_EXPERTS = "--num-experts 4 --tensor-model-parallel-size 2 --sequence-parallel"
BASES = [
    _COMMON.split(),
    f"{_COMMON} {_LLAMA} --use-distributed-optimizer --save out --load out".split(),
    f"{_COMMON} {_LLAMA} {_EXPERTS}".split(),
]
_VALUES = {int: ["-1", "0", "1", "2", "64"], float: ["-1", "0", "0.5", "1", "64"]}
_SPELLINGS = {
    "--split": ["'99,1,0'", "[99, 1, 0]", "99:1", "90-5-5", "98%/2%", "1.", "90,-5,15", "1e2,1"],
    "--data-path": ["0.5 a 1e-1 b", "a b c", "a 1 b 1", "1 a 0 b"],
}


@functools.cache
def _parser():
    return arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))


@functools.cache
def settings():
    """Each of upstream's switches, choices and numbers, as the words of one flag."""
    found = [["--split", text] for text in _SPELLINGS["--split"]]
    found += [["--data-path", *text.split()] for text in _SPELLINGS["--data-path"]]
    for flag, action in _parser()._option_string_actions.items():
        if action.dest == "help":
            continue
        if action.nargs == 0:
            found.append([flag])
        choices = [str(getattr(choice, "name", choice)) for choice in action.choices or ()]
        found += [[flag, value] for value in choices or _VALUES.get(action.type, ())]
    return found


@contextlib.contextmanager
def on_a_cluster():
    """Upstream's validation then finds a GPU, and its libraries."""
    with cpu_layer(), assumed_libraries():
        yield


def upstream_accepts(words):
    silence = io.StringIO()
    with (
        outside_any_job(),
        contextlib.redirect_stdout(silence),
        contextlib.redirect_stderr(silence),
        warnings.catch_warnings(action="ignore"),
    ):
        os.environ.update(WORLD_SIZE=str(WORLD_SIZE), NVTE_CPU_OFFLOAD_V1="1")
        try:
            args = copy.deepcopy(_parser().parse_args(words))
            args.rank, args.world_size = 1, WORLD_SIZE  # Only rank 0 prints all the arguments.
            os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8" if "fsdp" in str(words) else "1"
            arguments.validate_args(args)
            data = argument_utils.gpt_data_config_from_args(args)
            config = argument_utils.pretrain_cfg_container_from_args(args, data_cfg=data)
            config.validate()
            config.finalize()
        except (Exception, SystemExit):
            return False
    return True


def random_command(random, length):
    """A base, and as many further flags as upstream lets pass of `length` that are drawn."""
    words = random.choice(BASES)
    with on_a_cluster():
        for setting in random.sample(settings(), length):
            if upstream_accepts([*words, *setting]):
                words = [*words, *setting]
    return words
