import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ext.kernels import causal, tiled
from megatron_ext.kernels.causal import Scoring, causal_attention
from megatron_ext.kernels.context_parallel import balanced_positions
from megatron_ext.kernels.documents import attend_within_documents


def by_the_book(query, key, value, scoring, positions, documents):
    """The whole matrix, in fp64."""
    sharing = query.shape[1] // key.shape[1]
    key, value = (each.double().repeat_interleave(sharing, dim=1) for each in (key, value))
    scores = query.double() @ key.mT * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    distance = positions[:, None] - torch.arange(key.shape[2])
    seen = (distance >= 0) & (documents[positions][:, None] == documents)
    if scoring.window is not None:
        seen &= distance <= scoring.window
    weights = scores.exp() * seen
    sink = 0 if scoring.sinks is None else scoring.sinks.double().exp()[:, None, None]
    return (weights / (weights.sum(dim=3, keepdim=True) + sink) @ value).to(query.dtype)


def tensors(queries, keys, groups=2, value_channels=8, dtype=torch.float32):
    torch.manual_seed(keys)
    shapes = [(2, 4, queries, 8), (2, groups, keys, 8), (2, groups, keys, value_channels)]
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same(output, expected, inputs, tolerance=1e-4):
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        [output, *torch.autograd.grad(output, inputs, grad)],
        [expected, *torch.autograd.grad(expected, inputs, grad)],
        atol=tolerance,
        rtol=tolerance,
    )


@pytest.fixture(scope="module")
def small_tiles():
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.setattr(causal, "_TILE_QUERIES", 5)
        patch.setattr(tiled, "_TILE", 5)
        causal._band_template.cache_clear()
        yield
    causal._band_template.cache_clear()


@pytest.mark.slow
def test_compiled_bf16_tiles_match_the_definition():
    inputs, scoring = tensors(300, 400, dtype=torch.bfloat16), Scoring(0.3, prefer_tiles=True)
    expected = by_the_book(*inputs, scoring, torch.arange(100, 400), torch.zeros(400))
    assert_same(causal_attention(*inputs, scoring), expected, inputs, tolerance=0.03)


@pytest.mark.parametrize(
    "scoring",
    [Scoring(1), Scoring(1, dropout=0.1), Scoring(1, window=600), Scoring(1, softcap=5)],
)
def test_no_tensor_is_as_large_as_the_matrix_and_neither_is_what_is_saved(scoring):
    class Watch(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            self.largest = max(self.largest, getattr(result, "numel", int)())
            return result

    saved = {}

    def save(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 4
        return tensor

    matrix = 2 * 4 * 2048 * 2048
    inputs = tensors(2048, 2048, value_channels=4)
    with Watch() as watch, torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        causal_attention(*inputs, scoring).sum().backward()
    assert watch.largest <= matrix / 8 and sum(saved.values()) <= matrix / 8


def test_dropout_is_the_same_in_the_backward_pass():
    query, key, value = tensors(300, 300)
    output = causal_attention(query, key, value, Scoring(1, dropout=0.5)).sum()
    # The output is linear in the values, with the very weights that the forward pass kept.
    torch.testing.assert_close((torch.autograd.grad(output, value)[0] * value).sum(), output)


@given(
    chunk=st.integers(1, 9),
    size=st.integers(1, 3),
    rank=st.integers(0, 2),
    cuts=st.sets(st.integers(1, 53), max_size=4),
    window=st.none() | st.integers(0, 20),
    groups=st.sampled_from([1, 2, 4]),
    value_channels=st.sampled_from([4, 8, 12]),
    exotic=st.booleans(),
)
def test_any_share_of_any_documents_matches_the_definition(
    small_tiles, chunk, size, rank, cuts, window, groups, value_channels, exotic
):
    length = 2 * size * chunk
    bounds = sorted({0, length, *(cut for cut in cuts if cut < length)})
    runs = balanced_positions([0, length], rank % size, size)
    inputs = tensors(2 * chunk, length, groups, value_channels)
    extras = {"softcap": 2.0, "sinks": torch.randn(4)} if exotic else {}
    scoring = Scoring(0.4, window=window, **extras)
    positions = torch.tensor(list(itertools.chain(*runs)))
    documents = torch.bucketize(torch.arange(length), torch.tensor(bounds), right=True)
    expected = by_the_book(*inputs, scoring, positions, documents)
    assert_same(attend_within_documents(*inputs, scoring, runs, [bounds]), expected, inputs)


@given(st.integers(1, 23), st.integers(0, 12), st.none() | st.integers(0, 15), st.integers(1, 2))
def test_tiles_match_the_definition(small_tiles, queries, earlier, window, groups):
    keys = queries + earlier
    inputs = tensors(queries, keys, groups, value_channels=6)
    scoring = Scoring(0.4, window=window)
    expected = by_the_book(*inputs, scoring, torch.arange(earlier, keys), torch.zeros(keys))
    assert_same(tiled.tiled_attention(*inputs, 0.4, window), expected, inputs)


def test_a_callers_boolean_mask_is_honoured(small_tiles):
    inputs, documents = tensors(12, 12), torch.tensor([0] * 5 + [1] * 7)
    hidden = (documents[:, None] != documents).expand(2, 1, -1, -1)
    expected = by_the_book(*inputs, Scoring(0.4), torch.arange(12), documents)
    assert_same(causal_attention(*inputs, Scoring(0.4), hidden), expected, inputs)
