"""The faster GPU kernels: their logic on a CPU, and their budgets on meta tensors."""

import io
import os
from contextlib import redirect_stderr
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ext.compat import devices
from megatron_ext.features.gpu_kernels import flex, varlen, wgrad
from megatron_ext.kernels.causal import Scoring
from megatron_ext.kernels.context_parallel import as_index, balanced_positions
from megatron_ext.kernels.documents import attend_within_documents
from megatron_ext.kernels.loss import as_masked_sum
from tests.gpu_check import kernels
from tests.harness.cuda_operators import cuda_operators
from tests.harness.matrix import CP, PP, SHARDED, SP
from tests.harness.runs import LLAMA, train
from tests.kernels.test_attention import assert_same, by_the_book, tensors

EXPERTS = f"{LLAMA} --num-experts 4 --moe-router-topk 2 --num-layers 1"
OVERLAPPED = f"{SHARDED} --overlap-grad-reduce --overlap-param-gather"


@st.composite
def layouts(draw, unit=1):
    """The positions of one rank's queries, and each row's documents."""
    ranks = draw(st.integers(1, 3))
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    segments = [2 * ranks * unit * sum(sizes[:n]) for n in range(len(sizes) + 1)]
    length = segments[-1]
    bounds = [segments]  # As packing has it: each document is balanced on its own.
    if draw(st.booleans()):
        cuts = st.sets(st.integers(1, length - 1), max_size=4)
        segments, bounds = [0, length], [[0, *sorted(draw(cuts)), length] for _ in range(2)]
    if ranks == 1:
        return [range(length)], bounds
    return balanced_positions(segments, draw(st.integers(0, ranks - 1)), ranks), bounds


def defined(inputs, scoring, positions, bounds):
    queries, keys = as_index(positions, "cpu"), torch.arange(bounds[0][-1])
    rows = []
    for row in range(2):
        documents = torch.bucketize(keys, torch.tensor(bounds[row % len(bounds)]), right=True)
        own = (each[row : row + 1] for each in inputs)
        rows.append(by_the_book(*own, scoring, queries, documents))
    return torch.cat(rows)


@given(layouts(), st.none() | st.integers(0, 9), st.booleans(), st.sampled_from([8, 6]))
def test_flash_attention_matches_the_definition(layout, window, has_sinks, value_channels):
    positions, bounds = layout
    inputs = tensors(sum(map(len, positions)), bounds[0][-1], value_channels=value_channels)
    sinks = [torch.randn(4, requires_grad=True)] if has_sinks else []
    scoring = Scoring(0.3, window=window, sinks=next(iter(sinks), None))
    with cuda_operators():
        output = varlen.attend(*inputs, scoring, positions, bounds)
        assert_same(output, defined(inputs, scoring, positions, bounds), inputs + sinks)


@given(layouts(unit=23), st.none() | st.integers(0, 400))
def test_flex_attention_visits_every_block_that_is_seen(layout, window):
    positions, bounds = layout
    mask = flex.block_mask(tuple(positions), tuple(map(tuple, bounds)), window, torch.device("cpu"))
    queries, keys = as_index(positions, "cpu"), torch.arange(bounds[0][-1])
    for row, starts in enumerate(bounds):
        documents = torch.bucketize(keys, torch.tensor(starts), right=True)
        distance = queries[:, None] - keys
        seen = (documents[queries, None] == documents) & (distance >= 0)
        seen &= distance <= (len(keys) if window is None else window)

        def listed(counts, indices, row=row, shape=seen.shape):
            is_used = torch.arange(indices.shape[3]) < counts[row, 0, :, None]
            blocks = torch.zeros_like(is_used).scatter(1, indices[row, 0].long(), is_used)
            return blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[
                : shape[0], : shape[1]
            ]

        by_token = mask.mask_mod(row, 0, torch.arange(len(queries))[:, None], keys)
        masked = listed(mask.kv_num_blocks, mask.kv_indices) & by_token
        assert torch.equal(masked | listed(mask.full_kv_num_blocks, mask.full_kv_indices), seen)


def test_a_soft_cap_with_sinks_matches_the_definition(eager):
    positions, bounds = balanced_positions([0, 300], 1, 3), [[0, 7, 150, 300], [0, 300]]
    inputs = [each.detach() for each in tensors(100, 300)]  # A CPU has no backward pass for it.
    scoring = Scoring(0.3, window=90, softcap=0.5, sinks=torch.randn(4))
    output = flex.attend(*inputs, scoring, positions, bounds)
    torch.testing.assert_close(output, defined(inputs, scoring, positions, bounds))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.names.append(operator.__name__)
        return operator(*arguments, **options or {})


@pytest.mark.parametrize(
    ("length", "ranks", "window", "documents", "gib_on_a_cpu"),
    [
        (8192, 1, 4096, 1, 0.16),
        (8192, 2, None, 1, 0.10),
        (32768, 4, None, 1, 0.27),
        (131072, 8, None, 1, 0.82),
        (8192, 1, None, 64, 0.16),
        (32768, 4, 4096, 64, 0.27),
    ],
)
def test_a_layer_of_full_size_keeps_little_in_two_calls(
    length, ranks, window, documents, gib_on_a_cpu, monkeypatch
):
    """A meta tensor has no values, so any wait for the device would raise."""
    monkeypatch.setattr(devices, "is_cuda", lambda device: True)
    positions = balanced_positions([0, length], 0, ranks) if ranks > 1 else [range(length)]
    shapes = [(1, 32, length // ranks, 128), (1, 8, length, 128), (1, 8, length, 128)]
    inputs = [torch.empty(each, dtype=torch.bfloat16, device="meta") for each in shapes]
    bounds, kept = [range(0, length + 1, length // documents)], {}

    def keep(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda each: each), Calls() as calls:
        leaves = (each.requires_grad_() for each in inputs)
        varlen.attend(*leaves, Scoring(1, dropout=0.1, window=window), positions, bounds)
    assert 0.9 < sum(kept.values()) / 2**30 / gib_on_a_cpu < 1.2
    assert len([name for name in calls.names if "attention" in name]) == min(ranks, 2)


@pytest.mark.parametrize(("bounds", "may_be_cudnn"), [([0, 20], True), ([0, 7, 20], False)])
def test_lengths_that_vary_never_reach_cudnn(bounds, may_be_cudnn, monkeypatch):
    seen = []

    def noting(query, *_, **__):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return query

    monkeypatch.setattr(devices, "is_cuda", lambda device: True)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    attend_within_documents(*tensors(20, 20), Scoring(1), [range(20)], [bounds])
    assert set(seen) == {may_be_cudnn}


@pytest.mark.parametrize(
    "flags",
    [
        f"{LLAMA} {SP} --reset-attention-mask",
        f"{LLAMA} {CP} --reset-attention-mask --softmax-type learnable",
        f"{LLAMA} {CP} --window-size 50,0 --cp-comm-type a2a",
        f"{PP} --position-embedding-type rope --mtp-num-layers 1",
        f"{EXPERTS} {OVERLAPPED}",
        f"{EXPERTS} {SP}",
        f"{EXPERTS} --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall",
    ],
    ids=lambda flags: " ".join(flags.replace(LLAMA, "").split()),
)
def test_two_ranks_get_the_plain_kernels_gradients(flags, te_ranks, corpus):
    flags = f"{flags} --seq-length 128 --data-path {corpus}"
    for error, failures in te_ranks.run(2, kernels.gradient_error, flags):
        assert 0 < error < kernels.TOLERANCE and not failures


def test_grouped_experts_wait_for_their_weights(te_ranks, corpus):
    """With stale weights, the steps after the first would differ."""
    flags = f"{EXPERTS} --transformer-impl torch --bf16 --lr 1e-2 --data-path {corpus}"
    overlapped = te_ranks.run(2, train, flags, OVERLAPPED, "--ddp-bucket-size 1000")[0]
    assert overlapped.losses == te_ranks.run(2, train, flags, SHARDED)[0].losses


def train_with_a_broken_kernel(flags):
    def overwriting(inputs, grad_output, main_grad):
        main_grad.copy_(grad_output.T @ inputs)

    kernel = overwriting if os.environ["RANK"] == "1" else wgrad.accumulate
    with mock.patch.object(wgrad, "accumulate", kernel), redirect_stderr(notes := io.StringIO()):
        return train(flags), notes.getvalue()


def test_a_kernel_that_is_wrong_on_one_rank_is_used_by_none(te_ranks, corpus):
    flags = f"{LLAMA} --transformer-impl torch --bf16 --data-path {corpus}"
    (record, notes), _ = te_ranks.run(2, train_with_a_broken_kernel, flags)
    assert "gradient accumulation fusion failed its check on rank 1" in notes
    plain = te_ranks.run(2, train, flags, "--no-gpu-kernels")[0]
    assert record.gradient_norms == plain.gradient_norms


def test_grouped_gemm_says_what_it_lacks(corpus, capsys):
    train(EXPERTS, f"--moe-grouped-gemm --train-iters 1 --data-path {corpus}")
    assert "--moe-grouped-gemm needs a GPU" in capsys.readouterr().err


def micro_batch_on_meta_tensors(flags):
    """Returns the operators of one more micro-batch. Only the documents have values."""
    from megatron.core.utils import unwrap_model
    from megatron.training.callbacks import Callback

    calls = Calls()

    class OneMore(Callback):
        def on_train_end(self, context):
            gpt = unwrap_model(context.model[0]).to("meta")
            for parameter in gpt.parameters():
                parameter.main_grad = torch.empty_like(parameter, dtype=torch.float32)
            frequencies = gpt.rotary_pos_emb(32).to("meta")
            gpt.rotary_pos_emb.forward = lambda *_, **__: frequencies
            tokens = torch.empty(2, 32, dtype=torch.long, device="meta")
            documents, mask = torch.arange(33).expand(2, -1) // 9, tokens.float()
            with calls, as_masked_sum():
                losses = gpt(tokens, tokens, documents, labels=tokens, loss_mask=mask)
                (losses * mask).sum().backward()

    train(flags, "--train-iters 1 --eval-iters 0", callbacks=[OneMore()])
    return calls.names


def test_a_micro_batch_never_waits_for_the_device(te_ranks, corpus):
    """A meta tensor has no values, so any wait would raise."""
    flags = f"{LLAMA} --transformer-impl torch --bf16 --reset-attention-mask --data-path {corpus}"
    names = te_ranks.run(1, micro_batch_on_meta_tensors, flags)[0]
    assert len([name for name in names if "attention_forward" in name]) == 4


def gradient_norms_with_weighed_losses(flags):
    from megatron.core.utils import unwrap_model
    from megatron.training.callbacks import Callback

    class Weigher(Callback):
        def on_train_start(self, context):
            weights = torch.linspace(0, 2, 32)
            unwrap_model(context.model[0]).register_forward_hook(lambda *call: call[2] * weights)

    return train(flags, callbacks=[Weigher()]).gradient_norms


def test_a_hook_may_weigh_the_losses_in_its_own_way(te_ranks, corpus):
    flags = f"{LLAMA} --transformer-impl torch --train-iters 2 --eval-iters 0 --data-path {corpus}"
    (norms,) = te_ranks.run(1, gradient_norms_with_weighed_losses, flags)
    local = f"{flags} --transformer-impl local"
    assert norms == pytest.approx(
        te_ranks.run(1, gradient_norms_with_weighed_losses, local)[0], 0.1
    )


def reads_of_the_device(flags):
    from megatron_ext.training import batches

    with mock.patch.object(batches, "document_ids", wraps=batches.document_ids) as reads:
        return train(flags).losses, reads.call_count


def test_only_the_rank_that_has_the_sample_looks_for_its_documents(te_ranks, corpus):
    flags = f"{LLAMA} {SP} --transformer-impl torch --reset-attention-mask --data-path {corpus}"
    flags += " --train-iters 1 --eval-iters 0"
    (losses, first), (_, second) = te_ranks.run(2, reads_of_the_device, flags)
    assert (first, second) == (4, 0)
    (plain, _), (_, second) = te_ranks.run(2, reads_of_the_device, f"{flags} --no-gpu-kernels")
    assert plain == losses and second == 4
