import pytest
import torch
from megatron.core.transformer import TransformerConfig

from megatron_ext.kernels.norms import LayerNorm, RMSNorm
from tests.harness import stand_ins
from tests.harness.runs import LLAMA, largest_difference, train


@pytest.mark.parametrize(("ours", "torchs"), [(LayerNorm, "LayerNorm"), (RMSNorm, "RMSNorm")])
def test_a_zero_centered_gain_is_the_weight_plus_one(ours, torchs, eager):
    config = TransformerConfig(
        num_layers=1, hidden_size=8, num_attention_heads=1, layernorm_zero_centered_gamma=True
    )
    norm, reference = ours(config, 8, 1e-5), getattr(torch.nn, torchs)(8, 1e-5)
    assert not norm.weight.any()
    with torch.no_grad():
        reference.weight += norm.weight.normal_()
    hidden = torch.randn(3, 2, 8).transpose(0, 1)
    torch.testing.assert_close(norm(hidden), reference(hidden))


@pytest.mark.slow
def test_lightop_is_used_where_it_is_installed_and_announced_where_not(corpus, capsys):
    flags = f"{LLAMA} --qk-layernorm --data-path {corpus}"
    reference = train(flags)
    assert train(flags, "--normalization LightopRMSNorm").losses == reference.losses
    assert "lightop is not installed" in capsys.readouterr().err
    with stand_ins.installed("lightop", stand_ins.lightop()) as lightop:
        record = train(flags, "--normalization LightopRMSNorm")
    assert lightop.calls > 0 and largest_difference(record, reference) < 1e-4
