import torch

from megatron_ext.convert.rounding import narrowed


def test_a_change_below_half_a_step_survives_on_average():
    torch.manual_seed(0)
    start = (torch.rand(100_000) + 1).bfloat16() * torch.tensor([1, -1]).repeat(50_000)
    tuned = start.float() + 1e-3
    assert torch.equal(tuned.bfloat16(), start)
    rounded = narrowed(tuned, torch.bfloat16, "a")
    assert abs((rounded.float() - start.float()).mean() - 1e-3) < 5e-5
    assert (rounded.float() - tuned).abs().max() < 2**-6
    assert torch.equal(rounded, narrowed(tuned, torch.bfloat16, "a"))


def test_what_bf16_can_hold_stays_exact():
    values = torch.tensor([[0.0, -1.5], [torch.inf, 2.0**-100]]).T
    assert torch.equal(narrowed(values, torch.bfloat16, "a").float(), values)
