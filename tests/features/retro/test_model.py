"""The model, against the logits of megatron-core 0.15.3 and against what causality allows."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback
from safetensors.torch import load_file

from megatron_ext import RetroConfig
from tests.harness.runs import LLAMA, largest_difference, train

MOCK = "--mock-data --retro-add-retriever --retro-chunk-length 4 --eval-iters 0"
STILL = "--retro-encoder-hidden-dropout 0 --retro-encoder-attention-dropout 0"
REFERENCE = """
    --num-layers 9 --hidden-size 16 --num-attention-heads 2 --seq-length 16 --vocab-size 64
    --max-position-embeddings 16 --untie-embeddings-and-output-weights --no-bias-gelu-fusion
    --make-vocab-size-divisible-by 1 --retro-no-final-norm
"""


def with_model(examine, *flags):
    class Examiner(Callback):
        def on_train_start(self, context):
            with torch.no_grad():
                examine(unwrap_model(context.model[0]).eval())

    train(MOCK, "--train-iters 1 --global-batch-size 2", *flags, callbacks=[Examiner()])


def logits(model, tokens, neighbors):
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    return model(tokens, positions, None, context_input_ids=neighbors.flatten(end_dim=2))


@pytest.mark.parametrize("kernels", ["torch", "local"])
@pytest.mark.slow
def test_the_logits_of_0_15_3(kernels):
    stored = load_file(Path(__file__).with_name("reference_0153.safetensors"))
    weights = {k.removeprefix("param."): v for k, v in stored.items() if k.startswith("param.")}

    def examine(model):
        assert weights.keys() == dict(model.named_parameters()).keys()
        model.load_state_dict(weights, strict=False)
        ours = logits(model, stored["tokens"], stored["neighbor_tokens"])
        assert (ours - stored["logits"]).abs().max() < 1e-4

    with_model(examine, REFERENCE, f"--transformer-impl {kernels}")


@pytest.mark.slow
def test_nothing_changes_an_earlier_position_than_it_may():
    def examine(model):
        @given(st.integers(0, 2**31), st.integers(4, 32), st.data())
        def holds(seed, length, data):
            random = torch.Generator().manual_seed(seed)
            tokens = torch.randint(200, (2, length), generator=random)
            neighbors = torch.randint(200, (2, length // 4, 2, 8), generator=random)
            before = logits(model, tokens, neighbors)
            if data.draw(st.booleans()):
                tokens[1, first := data.draw(st.integers(0, length - 1))] += 1
            else:
                chunk = data.draw(st.integers(0, length // 4 - 1))
                neighbors[1, chunk, seed % 2, seed % 8] += 1
                first = (chunk + 1) * 4 - 1
            changed = (logits(model, tokens, neighbors) != before).any(dim=2)
            assert changed.nonzero()[0].tolist() == [1, first]

        holds()

    with_model(examine, LLAMA, "--retro-layers 2 3")


@pytest.mark.parametrize(
    ("layers", "expected"), [(1, [1]), (4, [3]), (12, [6, 9, 12]), (16, [9, 12, 15])]
)
def test_the_config(layers, expected):
    sizes = {"num_layers": layers, "hidden_size": 8, "num_attention_heads": 1}
    config = RetroConfig(**sizes, retro_chunk_length=64, retro_split_preprocessing="98,2,0")
    assert isinstance(config, TransformerConfig) and config.retro_retrieved_length == 128
    assert config.cross_attention_layers == expected
    with pytest.raises(ValueError, match="retro_split_preprocessing"):
        RetroConfig(**sizes)


@pytest.mark.slow
def test_recomputation_changes_nothing():
    flags = MOCK, "--retro-layers 2 4 --train-iters 2"
    full = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    assert largest_difference(train(*flags, full), train(*flags)) < 1e-5


def test_every_weight_learns_and_the_encoder_has_its_depth():
    record = train(MOCK, STILL, LLAMA, "--retro-encoder-layers 3 --train-iters 1")
    assert any("encoder.layers.2." in name for name in record.gradients)
    assert [name for name, gradient in record.gradients.items() if not gradient.any()] == []
