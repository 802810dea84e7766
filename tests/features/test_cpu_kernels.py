"""Half precision on processors that lack its instructions, and fp32 on oneDNN."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.features.cpu_kernels import products
from megatron_ext.launch import host
from tests.harness.runs import DEEPSEEK, LLAMA, largest_difference, train

HALF_TYPES = [torch.bfloat16, torch.float16]
PRODUCTS = {
    "mm": lambda c, a, b: a[0] @ b[0],
    "mm, out": lambda c, a, b: torch.mm(a[0], b[0], out=c.new_empty(0)),
    "bmm": lambda c, a, b: a @ b,
    "bmm, out": lambda c, a, b: torch.bmm(a, b, out=torch.empty_like(c)),
    "addmm": lambda c, a, b: torch.addmm(c[0, 0], a[0], b[0], alpha=0.5),
    "addmm, out": lambda c, a, b: torch.addmm(c[0], a[0], b[0], out=torch.empty_like(c[0])),
    "addmm_": lambda c, a, b: (c[0].addmm_(a[0], b[0], beta=2), c[0])[1],
    "addmm_ over NaN": lambda c, a, b: c[0].fill_(torch.nan).addmm_(a[0], b[0], beta=0),
    "baddbmm": lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5, alpha=2),
    "baddbmm, out": lambda c, a, b: torch.baddbmm(c, a, b, out=torch.empty_like(c)),
}


def operand_types(run):
    """By operator, the types of the first operand with which it was called."""
    with torch.profiler.profile(record_shapes=True) as profile:
        run()
    found = {}
    for event in profile.profiler.kineto_results.events():
        found.setdefault(event.name(), set()).update(event.dtypes()[:1])
    return found


@given(
    st.sampled_from(list(PRODUCTS.values())),
    st.sampled_from(HALF_TYPES),
    st.tuples(*[st.integers(0, 9)] * 3).filter(lambda sizes: sizes[0] > 0),
    st.booleans(),
)
def test_a_product_is_the_exact_one_rounded_once(product, dtype, sizes, is_transposed):
    rows, inner, columns = sizes
    # Small whole numbers, of which fp32 sums are exact and half-precision sums are not.
    c, a, b = (
        torch.randint(-30, 30, (2, *shape)).double()
        for shape in ((rows, columns), (rows, inner), (inner, columns))
    )
    b = b.mT.contiguous().mT if is_transposed else b
    with products.in_fp32(dtype):
        result = product(c.to(dtype), a.to(dtype), b.to(dtype))
    assert result.dtype == dtype and torch.equal(result, product(c, a, b).to(dtype))


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_attention_is_that_of_fp32(dtype):
    torch.manual_seed(0)
    *inputs, grad = torch.randn(4, 2, 2, 20, 8).to(dtype)
    mask = torch.randn(20, 20).to(dtype)

    def attend(wide):
        leaves = [each.to(wide).requires_grad_() for each in inputs]
        output = F.scaled_dot_product_attention(*leaves, mask.to(wide))
        return output, *torch.autograd.grad(output, leaves, grad.to(wide))

    with products.in_fp32(dtype):
        output, *gradients = attend(dtype)
    expected, *expected_gradients = attend(torch.float32)
    assert torch.equal(output, expected.to(dtype))
    for ours, theirs in zip(gradients, expected_gradients, strict=True):
        assert ours.dtype == dtype and (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize("model", [LLAMA, DEEPSEEK, "--transformer-impl local"], ids=range(3))
@pytest.mark.slow
def test_a_run_without_the_instructions_says_so_and_trains_alike(
    model, corpus, monkeypatch, capsys
):
    flags = f"{model} --bf16 --train-iters 2 --init-method-std 0.02 --data-path {corpus}"
    monkeypatch.setattr(host, "multiplies_natively", lambda dtype: True)
    native = train(flags)
    assert "no bf16 instructions" not in capsys.readouterr().err
    monkeypatch.setattr(host, "multiplies_natively", lambda dtype: False)
    records = []
    types = operand_types(lambda: records.append(train(flags)))
    assert "no bf16 instructions" in capsys.readouterr().err
    assert "float" in types["aten::mm"] and largest_difference(records[0], native) < 0.02

    half = torch.ones(9, 9, dtype=torch.bfloat16)
    assert operand_types(lambda: half @ half)["aten::mm"] == {"c10::BFloat16"}


@pytest.mark.parametrize("vectors", ["AVX2", "AVX512"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_large_products_go_to_onednn(is_transposed, vectors, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    gains = is_transposed or vectors == "AVX512"
    left, right = torch.randn(256, 512, requires_grad=True), torch.randn(512, 1024)
    right = right.T.contiguous().T if is_transposed else right
    with products.on_onednn():
        assert ("mkldnn::_linear_pointwise" in operand_types(lambda: left @ right)) == gains
        assert "mkldnn::_linear_pointwise" not in operand_types(lambda: left[:8] @ right)
        uneven = torch.randn(257, 512)  # As an expert's rows are.
        assert "mkldnn::_linear_pointwise" not in operand_types(lambda: uneven @ right)
        product = left @ right
        product.backward(product.detach())
    exact = left.detach().double() @ right.double()
    assert product.is_contiguous() and (product - exact).norm() < 1e-6 * exact.norm()
    exact = exact @ right.double().T
    assert (left.grad - exact).norm() < 1e-6 * exact.norm()
