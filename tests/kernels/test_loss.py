import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ext.kernels import loss
from megatron_ext.kernels.loss import linear_cross_entropy


@pytest.fixture(autouse=True, scope="module")
def small_tiles():
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.setitem(loss._TILE_ELEMENTS, "cpu", 200)
        yield


def inputs(tokens, vocabulary):
    torch.manual_seed(tokens)
    hidden = torch.randn(tokens, 4, requires_grad=True)
    weight = torch.randn(vocabulary, 4, requires_grad=True)
    return hidden, weight, torch.randint(vocabulary, (tokens,))


@given(st.integers(1, 70), st.integers(1, 90), st.sampled_from(["mask", "other", "none", "zero"]))
def test_losses_and_gradients_match_torch_however_the_losses_are_weighed(tokens, vocabulary, kind):
    hidden, weight, labels = inputs(tokens, vocabulary)
    mask = (torch.rand(tokens) > 0.3).float() * (kind != "zero")
    grad = torch.randn(tokens) if kind == "other" else mask * 0.37
    losses, correct = linear_cross_entropy(hidden, weight, labels, None if kind == "none" else mask)
    logits = hidden @ weight.T
    expected = F.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(losses, expected)
    assert torch.equal(correct, logits.argmax(dim=1) == labels)
    torch.testing.assert_close(
        torch.autograd.grad(losses, (hidden, weight), grad),
        torch.autograd.grad(expected, (hidden, weight), grad),
    )


def test_backward_twice_and_a_frozen_weight():
    hidden, weight, labels = inputs(20, 30)
    total = linear_cross_entropy(hidden, weight.detach(), labels, torch.ones(20))[0].mean()
    expected = torch.autograd.grad(F.cross_entropy(hidden @ weight.T, labels), hidden)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(total, hidden, retain_graph=True), expected)


def test_the_whole_logits_never_exist_and_a_masked_sum_takes_three_products():
    class Watch(TorchDispatchMode):
        largest = products = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            self.largest = max(self.largest, getattr(result, "numel", int)())
            self.products += operator.__name__.startswith(("mm", "addmm"))
            return result

    hidden, weight, labels = inputs(160, 50)
    with Watch() as watch:
        linear_cross_entropy(hidden, weight, labels, torch.ones(160))[0].mean().backward()
    assert watch.largest < 160 * 50 / 8
    assert watch.products == 3 * loss._MOST_TILES


@given(st.integers(1, 100), st.floats(0, 1), st.booleans())
def test_a_masked_sum_needs_no_masked_rows_and_no_wait(tokens, share, is_cuda):
    hidden, weight, labels = inputs(tokens, 30)
    mask = (torch.rand(tokens) < share).float()
    with loss.as_masked_sum(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss.devices, "is_cuda", lambda device: is_cuda)
        losses, _ = linear_cross_entropy(hidden, weight, labels, mask)
    computed = tokens if is_cuda else min(tokens, int(mask.sum()) + 32)
    assert losses.count_nonzero() <= computed
    expected = F.cross_entropy(hidden @ weight.T, labels, reduction="none")
    torch.testing.assert_close(losses * mask, expected * mask)
    torch.testing.assert_close(
        torch.autograd.grad(losses, (hidden, weight), mask * 0.37),
        torch.autograd.grad(expected, (hidden, weight), mask * 0.37),
    )


def test_a_gpu_that_was_promised_a_masked_sum_gives_no_wrong_gradient(monkeypatch):
    hidden, weight, labels = inputs(20, 30)
    monkeypatch.setattr(loss.devices, "is_cuda", lambda device: True)
    with loss.as_masked_sum():
        losses, _ = linear_cross_entropy(hidden, weight, labels, torch.ones(20))
    losses.square().sum().backward()
    assert hidden.grad.isnan().all()
