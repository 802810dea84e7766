"""The branches that only a GPU takes, forced on meta tensors and on the CPU."""

import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from megatron_ext.compat import devices
from megatron_ext.errors import UsageError
from megatron_ext.inference.generation import Generator
from megatron_ext.inference.loading import open_checkpoint
from megatron_ext.inference.options import DecodingOptions
from megatron_ext.kernels import collectives, flux, loss
from megatron_ext.kernels.causal import Scoring, causal_attention
from megatron_ext.kernels.sdpa import sdpa
from tests.harness import stand_ins
from tests.harness.processes import ROOT
from tests.harness.ranks import dist_url
from tests.harness.runs import LLAMA, train
from tests.kernels.test_attention import assert_same, by_the_book, tensors


@pytest.fixture
def on_cuda(monkeypatch):
    monkeypatch.setattr(devices, "is_cuda", lambda device: True)
    monkeypatch.setattr(devices, "generation", lambda: 9)


@pytest.fixture
def calls(monkeypatch):
    """For each call of torch's attention: the keys' heads, and whether cuDNN may take it."""
    seen, attend = [], F.scaled_dot_product_attention

    def noting(query, key, value, **options):
        seen.append((key.shape[1], torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(query, key, value, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    return seen


def test_no_other_module_asks_a_tensor_for_its_kind_of_device():
    asking = re.compile(r"(?<!devices)\.is_(cuda|cpu)|device\.type\b")
    package = ROOT / "megatron_ext"
    paths = (path for path in package.rglob("*.py") if path.parent != package / "compat")
    assert [path.name for path in paths if asking.search(path.read_text())] == []


@pytest.mark.parametrize(
    ("dtype", "generation", "has_mask", "key_heads"),
    [
        (torch.bfloat16, 9, False, 8),
        (torch.bfloat16, 9, True, 32),
        (torch.float32, 9, False, 32),
        (torch.float16, 7, False, 32),
    ],
)
def test_shared_heads_go_only_to_flash_attention(
    dtype, generation, has_mask, key_heads, on_cuda, calls, monkeypatch
):
    monkeypatch.setattr(devices, "generation", lambda: generation)
    query, key = (torch.empty(1, heads, 8192, 128, dtype=dtype, device="meta") for heads in (32, 8))
    mask = torch.empty(8192, 8192, dtype=torch.bool, device="meta") if has_mask else None
    assert sdpa(query, key, key, mask).shape == query.shape
    assert calls == [(key_heads, True)]


def test_dropout_stays_in_one_fused_call(on_cuda, calls):
    query = torch.empty(1, 32, 8192, 128, dtype=torch.bfloat16, device="meta")
    causal_attention(query, query, query, Scoring(1, dropout=0.1))
    assert len(calls) == 1


@pytest.mark.parametrize(("queries", "window"), [(300, None), (290, None), (300, 21)])
def test_attention_matches_the_definition(queries, window, on_cuda):
    inputs, scoring = tensors(queries, 300, value_channels=6), Scoring(0.3, window=window)
    expected = by_the_book(*inputs, scoring, torch.arange(300 - queries, 300), torch.zeros(300))
    assert_same(causal_attention(*inputs, scoring), expected, inputs)


class Waits(torch.overrides.TorchFunctionMode):
    """Counts the calls that bring a tensor's values to the host."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        names = ("tolist", "item", "nonzero", "__bool__", "__int__", "__float__", "__index__")
        self.count += function.__name__ in names
        return function(*args, **kwargs or {})


def test_decoding_never_reaches_cudnn_and_waits_once_a_step(corpus, tmp_path, calls, request):
    train(LLAMA, f"--data-path {corpus} --train-iters 1 --save {tmp_path}")
    with open_checkpoint(tmp_path) as model:
        generator, prompts = Generator(model, DecodingOptions(max_new_tokens=4)), [[1, 2], [3]]
        expected = generator(prompts)
        request.getfixturevalue("on_cuda")
        calls.clear()
        assert generator(prompts) == expected
        options = DecodingOptions(4, 4, top_k=9, top_p=0.9, n_best=3, repetition_penalty=2.0)
        with Waits() as waits:
            Generator(model, options)(prompts)
    assert waits.count == 4
    assert calls and not any(may for _, may in calls)


@pytest.mark.parametrize("tiles", [1, 4, 16])
def test_tiles_add_little_to_the_rounding_of_the_weights_gradient(tiles, eager, monkeypatch):
    """Against one bf16 product from fp32 logits, which is what Megatron's own loss comes to."""
    monkeypatch.setitem(loss._TILE_ELEMENTS, "cpu", 512 * 64 // tiles)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 32).mul(0.3).bfloat16() for rows in (512, 64))
    labels = torch.randint(64, (512,))

    def gradient(dtype, losses):
        leaf = weight.to(dtype, copy=True).requires_grad_()
        return torch.autograd.grad(losses(hidden.to(dtype), leaf).mean() / 3, leaf)[0].double()

    exact = gradient(torch.float64, lambda h, w: F.cross_entropy(h @ w.T, labels))
    plain = gradient(torch.bfloat16, lambda h, w: F.cross_entropy((h @ w.T).float(), labels))
    ours = gradient(
        torch.bfloat16, lambda h, w: loss.linear_cross_entropy(h, w, labels, torch.ones(512))[0]
    )
    assert (ours - exact).norm() < (2 if tiles <= 4 else 3) * (plain - exact).norm()


def collectives_among(gpus, peers):
    """`gpus` has each rank's number for its own GPU."""

    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", init_method=dist_url(), rank=rank, world_size=2)
    with (
        mock.patch.multiple(devices, is_cuda=lambda _: True, gpu_count=lambda: len(set(gpus))),
        mock.patch.multiple(
            torch.cuda,
            current_device=lambda: gpus[rank],
            can_device_access_peer=lambda *pair: pair in peers,
        ),
    ):
        chosen = collectives.torch_collectives(dist.group.WORLD, torch.device("meta"))
    dist.destroy_process_group()
    return type(chosen).__name__


@pytest.mark.parametrize(
    ("gpus", "peers", "kind"),
    [
        ((0, 1), {(0, 1), (1, 0)}, "SymmetricMemory"),
        ((0, 1), {(0, 1)}, "Ring"),
        ((0, 1), set(), "Ring"),
        ((0, 0), {(0, 0)}, "Ring"),
    ],
)
def test_symmetric_memory_needs_gpus_that_reach_each_other(gpus, peers, kind, ranks):
    assert ranks.run(2, collectives_among, gpus, peers) == [kind, kind]


def test_flux_across_nodes_is_refused(monkeypatch):
    monkeypatch.setattr(flux, "count_nodes", lambda group: 2)
    with (
        stand_ins.installed("flux", stand_ins.flux("1.1.1")),
        pytest.raises(UsageError, match="one"),
    ):
        flux.Flux(None, False)
