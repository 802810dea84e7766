import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_ext.kernels.collectives import Ring, SymmetricMemory
from megatron_ext.rules import hardware
from tests.harness import stand_ins
from tests.harness.matrix import SP
from tests.harness.ranks import dist_url
from tests.harness.runs import EXPERTS, LLAMA, TINY, largest_difference, train


def check_primitives(kind):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", dist_url(), rank=rank, world_size=size)
    ops = kind(dist.group.WORLD)
    torch.manual_seed(0)
    inputs, weights = torch.randn(size, 2 * size, 5), torch.randn(size, 5, 7).mT
    with torch.library._scoped_library("symm_mem", "IMPL") as library:
        # PyTorch's own unfused versions stand in for its CUDA kernels, behind the real schemas.
        from torch.distributed import _symmetric_memory as memory

        library.impl("fused_all_gather_matmul", memory._fused_all_gather_matmul_fallback, "CPU")
        library.impl(
            "fused_matmul_reduce_scatter", memory._fused_matmul_reduce_scatter_fallback, "CPU"
        )
        product, gathered = ops.gather_matmul(inputs[0].chunk(size)[rank], weights[rank], True)
        share = ops.matmul_scatter(inputs[rank], weights[rank])
    torch.testing.assert_close(gathered, inputs[0])
    torch.testing.assert_close(product, inputs[0] @ weights[rank].T)
    torch.testing.assert_close(share, (inputs @ weights.mT).sum(dim=0).chunk(size)[rank])
    dist.barrier()
    dist.destroy_process_group()
    return True


@pytest.mark.parametrize(("kind", "size"), [(Ring, 2), (Ring, 3), (SymmetricMemory, 2)])
def test_the_primitives_match_their_definition(kind, size, ranks):
    assert all(ranks.run(size, check_primitives, kind))


def train_with_overlapped_shared_experts(flags):
    # The flag asks for CUDA streams, which the CPU layer runs one after the other.
    gpu_only = hardware._NEED_A_GPU.replace("moe_shared_expert_overlap", "")
    with mock.patch.object(hardware, "_NEED_A_GPU", gpu_only):
        return train(LLAMA, EXPERTS, SP, "--moe-shared-expert-overlap --train-iters 2", flags)


def test_a_shared_expert_that_communicates_by_itself_is_left_to_it(ranks, corpus):
    plain, overlapped = (
        ranks.run(2, train_with_overlapped_shared_experts, f"--data-path {corpus} {flag}")[0]
        for flag in ("", "--parallel-linear-impl overlap")
    )
    assert largest_difference(overlapped, plain) < 1e-4


def train_on_flux(version, flags):
    with stand_ins.installed("flux", stand_ins.flux(version)) as flux:
        return train(flags, "--parallel-linear-impl flux"), flux.layouts


@pytest.mark.parametrize("version", ["1.0.4", "1.1.1"])
@pytest.mark.parametrize("transposed", [False, True])
def test_flux_matches_the_ring(version, transposed, ranks, corpus):
    flags = f"{SP} --bf16 --data-path {corpus} --train-iters 2"
    reference = ranks.run(2, train, flags, "--parallel-linear-impl overlap")[-1]
    flags += " --flux-transpose-weight" * transposed
    record, layouts = ranks.run(2, train_on_flux, version, flags)[-1]
    assert layouts == {transposed}
    assert largest_difference(record, reference) < 5e-3


def test_flux_without_the_library_points_to_overlap(refusal, monkeypatch):
    monkeypatch.setenv("USE_FLUX_OVERLAP", "1")
    error = refusal(f"train {TINY} --mock-data --world-size 2 {SP} --bf16")
    assert "flux (USE_FLUX_OVERLAP) needs ByteDance's Flux" in error
    assert "--parallel-linear-impl overlap" in error


def test_flux_refuses_fp32(refusal):
    with stand_ins.installed("flux", stand_ins.flux("1.1.1")):
        error = refusal(f"train {TINY} --mock-data --world-size 2 {SP} --parallel-linear-impl flux")
    assert "needs --bf16 or --fp16" in error
