"""What TRL lacks, against plain fp64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.features.alignment.log_probs import log_probs_and_entropies
from megatron_ext.features.alignment.online.advantages import Targets
from megatron_ext.features.alignment.online.options import PPOOptions
from megatron_ext.features.alignment.online.rollouts import Rollout
from megatron_ext.kernels import loss


@pytest.mark.parametrize(
    ("tile", "is_compiled"),
    [(2**24, False), (100, False), pytest.param(100, True, marks=pytest.mark.slow)],
)
def test_log_probs_leave_padding_rows_out(tile, is_compiled, monkeypatch, request):
    if not is_compiled:
        request.getfixturevalue("eager")
    monkeypatch.setitem(loss._TILE_ELEMENTS, "cpu", tile)
    torch.manual_seed(0)
    hidden, weight = torch.randn(11, 8, requires_grad=True), torch.randn(24, 8, requires_grad=True)
    labels, mix = torch.randint(19, (11,)), torch.randn(2, 11)
    found = torch.stack(log_probs_and_entropies(hidden, weight, labels, 19, 0.7))
    sampled = torch.distributions.Categorical(logits=hidden.double() @ weight[:19].double().T / 0.7)
    expected = torch.stack([sampled.log_prob(labels), sampled.entropy()])
    torch.testing.assert_close(found, expected.float())
    ours, theirs = (
        torch.autograd.grad((x * mix).sum(), (hidden, weight)) for x in (found, expected)
    )
    torch.testing.assert_close(ours, theirs)


def drawn_batch(random):
    def rollout(length):
        names = ("old", "reference", "values")
        per_token = {name: random.normal(size=length).astype(np.float32) for name in names}
        return Rollout([1], [2] * length, float(random.normal(3, 2)), per_token)

    return [rollout(length) for length in random.integers(1, 7, size=5)]


@given(st.integers(0, 2**32), st.booleans(), st.sampled_from([0.01, 50.0]))
def test_ppos_targets_over_three_batches(seed, whitens, target):
    options = PPOOptions(
        ppo_gamma=0.9,
        ppo_lambda=0.7,
        ppo_kl_coefficient=0.3,
        ppo_kl_target=target,
        ppo_kl_horizon=20,
        ppo_normalize_rewards=True,
        ppo_reward_clip=0.8,
        ppo_whiten_advantages=whitens,
    )
    random, seen, coefficient = np.random.default_rng(seed), [], 0.3
    state = Targets(options).state_dict()
    for _ in range(3):
        targets = Targets(options)
        targets.load_state_dict(state)
        targets.set_for(batch := drawn_batch(random))
        state = targets.state_dict()

        seen += [each.reward for each in batch]
        advantages, kls = [], []
        for each in batch:
            old, reference, values = (
                each.per_token[name].astype(float) for name in ("old", "reference", "values")
            )
            rewards = -coefficient * (old - reference)
            rewards[-1] += np.clip((each.reward - np.mean(seen)) / np.std(seen, ddof=1), -0.8, 0.8)
            errors = rewards + 0.9 * np.array([*values[1:], 0]) - values
            own = [sum(e * 0.63**n for n, e in enumerate(errors[t:])) for t in range(len(errors))]
            np.testing.assert_allclose(each.per_token["returns"], own + values, atol=1e-6)
            advantages += own
            kls.append((old - reference).sum())
        if whitens:
            advantages = (advantages - np.mean(advantages)) / np.std(advantages, ddof=1)
        found = np.concatenate([each.per_token["advantages"] for each in batch])
        np.testing.assert_allclose(found, advantages, atol=1e-6)
        coefficient *= 1 + np.clip(np.mean(kls) / target - 1, -0.2, 0.2) * 5 / 20
        assert state["kl_coefficient"] == pytest.approx(coefficient)
