"""Hold plan's memory against the measured peak of tensor memory, in runs on the CPU."""

import argparse
import gc
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from typing import Any
from unittest import mock

import torch

from megatron_ext.compat.imports import import_megatron

BASE = """
    --num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 256 --micro-batch-size 2
    --max-position-embeddings 256 --global-batch-size 8 --train-iters 2 --lr 1e-4 --mock-data
    --tokenizer-type NullTokenizer --vocab-size 2048 --eval-iters 0 --device cpu
    --attention-dropout 0 --split 100,0,0
"""
LLAMA = """
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights
    --hidden-dropout 0
"""
EXPERTS = f"{LLAMA} --num-experts 4 --moe-router-topk 2 --moe-token-dispatcher-type alltoall"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
CASES = {
    "GPT-2": (1, ""),
    "Llama": (1, LLAMA),
    "Llama, bf16": (1, f"{LLAMA} --bf16"),
    "Llama, full recompute": (1, f"{LLAMA} {FULL}"),
    "GPT-2, bf16, full recompute": (1, f"--bf16 {FULL}"),
    "Llama, MLP recompute": (
        1,
        f"{LLAMA} --recompute-granularity selective --recompute-modules mlp",
    ),
    "Llama, DP 2, distributed optimizer, bf16": (2, f"{LLAMA} --use-distributed-optimizer --bf16"),
    "Llama, TP 2": (2, f"{LLAMA} --tensor-model-parallel-size 2"),
    "Llama, TP 2, SP": (2, f"{LLAMA} --tensor-model-parallel-size 2 --sequence-parallel"),
    "Llama, PP 2": (2, f"{LLAMA} --pipeline-model-parallel-size 2"),
    "GPT-2, PP 2, 2 virtual stages": (
        2,
        "--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 2",
    ),
    "Llama, CP 2": (2, f"{LLAMA} --context-parallel-size 2"),
    "MoE": (1, EXPERTS),
    "MoE, EP 2, bf16": (2, f"{EXPERTS} --expert-model-parallel-size 2 --bf16"),
    "MLA, MTP": (
        1,
        LLAMA.replace("--group-query-attention --num-query-groups 2", "")
        + "--multi-latent-attention --q-lora-rank 64 --kv-lora-rank 32 --qk-layernorm "
        "--qk-head-dim 32 --qk-pos-emb-head-dim 16 --v-head-dim 32 --mtp-num-layers 1",
    ),
}


def _living_bytes() -> int:
    gc.collect()
    tensors = (
        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
    )
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(words: list[str]) -> int:
    """The tensors that are alive before the second step, plus the peak of its allocations."""
    import_megatron()
    from megatron.training.callbacks import Callback

    from megatron_ext import pretrain

    class Meter(Callback):
        def on_train_step_start(self, context: Any) -> None:
            if context.train_state.iteration == 1:
                self.before = _living_bytes() - idle
                self.profile = torch.profiler.profile(profile_memory=True)
                self.profile.start()

        def on_train_step_end(self, context: Any) -> None:
            if context.train_state.iteration == 1:
                self.profile.stop()

    idle, meter = _living_bytes(), Meter()
    pretrain(words, callbacks=[meter])
    results: Any = meter.profile.profiler
    events = [each for each in results.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return meter.before + max(itertools.accumulate(each.nbytes() for each in events))


def _measure_rank(rank: int, words: list[str]) -> int:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    sys.stdout = sys.stderr
    wait = torch.distributed.Work.wait

    def wait_until_released(*args: Any) -> bool:
        """The profiler misses a tensor's end if gloo's thread is the last to let go of it."""
        done = wait(*args)
        time.sleep(0.01)
        return done

    with mock.patch.object(torch.distributed.Work, "wait", wait_until_released):
        return measure(words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to every run.")
    parser.add_argument("--only", default="", help="the cases whose names contain this")
    options, more = parser.parse_known_args()
    import_megatron()
    from megatron_ext.preflight import rehearsal_rank
    from megatron_ext.preflight.planning.plan import plan

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([rehearsal_rank.__name__, *rehearsal_rank.IMPORTED_LATE])
    print("| run | measured, MB | plan | of it, activations | Megatron's formula |")
    print("| --- | --- | --- | --- | --- |")
    for name, (size, flags) in CASES.items():
        if options.only not in name:
            continue
        words = [*f"{BASE} {flags} --world-size {size}".split(), *more]
        with (
            tempfile.TemporaryDirectory() as folder,
            context.Pool(size, maxtasksperchild=1) as pool,
        ):
            ranks = [(rank, [*words, f"--dist-url=file://{folder}/store"]) for rank in range(size)]
            peak = max(pool.starmap(_measure_rank, ranks, chunksize=1))
        planned, _ = plan(words)
        stage = max(planned["memory"]["torch"]["stages"], key=lambda each: each["total"])
        our_error = stage["total"] / peak - 1
        upstreams_error = planned["upstream_bytes"] / peak - 1
        share = stage["activations"] / stage["total"]
        print(
            f"| {name} | {peak / 1e6:.1f} | {our_error:+.1%} | {share:.0%} "
            f"| {upstreams_error:+.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
