"""Sets this process up for a run: its device, its threads and its allocator."""

import os
from contextlib import ExitStack

import torch

from megatron_ext.arguments.command import Command
from megatron_ext.launch import host
from megatron_ext.launch.address import spans_nodes
from megatron_ext.launch.ranks import processes_on_this_node

_COMPILED = "compiled at the start, which takes up to a minute unless an earlier run has done it"


def set_up_process(command: Command, stack: ExitStack) -> dict[str, str]:
    """Choose compilation, threads and allocator. Returns the summary's words for them."""
    args = command.args
    if not args.compile:
        stack.enter_context(torch.compiler.set_stance("force_eager"))

    if args.device == "cuda":
        index = 0 if args.external_gpu_device_mapping else args.local_rank
        torch.cuda.set_device(index)
        device = torch.cuda.get_device_name(index)
    else:
        one_node = not spans_nodes(args.dist_url, args.world_size, os.environ)
        neighbours = processes_on_this_node(os.environ) or (args.world_size if one_node else 1)
        threads = host.share_cores(neighbours)
        device = f"CPU, {threads} thread{'s' if threads > 1 else ''} per process"
        if args.transformer_impl == "torch":
            host.keep_freed_memory()
    for feature in command.active:
        feature.set_up_process(stack)
    compiled = _COMPILED if args.compile else "uncompiled"
    return {"device": device, "kernels": f"{args.transformer_impl}, {compiled}"}
