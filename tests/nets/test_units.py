"""`sprint` and `frugal` learn the same in any units."""

import gymnasium
import numpy as np
import pytest
import torch

from supple.nets.normalizers import Normalizer
from tests.support.agents import tiny


def in_units(scale):
    space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    env = gymnasium.wrappers.TransformObservation(gymnasium.make("Pendulum-v1"), lambda obs: obs * scale, space)
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward * float(scale[0]))


@pytest.mark.parametrize("recipe", ["sprint", "frugal"])
def test_a_run_is_the_same_with_sensors_and_rewards_a_million_times_smaller_or_larger(recipe):
    obs, scales = np.float32([0.6, 0.8, -2]), np.float32([[1, 1, 1], [2**-20, 2**20, 2**-30]])
    plain, scaled = (tiny(in_units(scale), recipe).learn(80).predict(obs * scale)[0] for scale in scales)
    assert plain != 0
    np.testing.assert_allclose(scaled, plain, rtol=1e-3)


def test_a_constant_reads_as_zero_and_a_rare_spike_is_clipped():
    normalizer, rows = Normalizer(3, clip=5), torch.tensor([[0.0, 300.1, 0.0]]).repeat(7, 1)
    for _ in range(100):
        normalizer.observe(rows, torch.ones(7, dtype=torch.bool))
    assert normalizer(rows[0]).abs().max() < 0.2
    assert normalizer(torch.tensor([1e-3, 300.1, -1e9]))[::2].tolist() == [5, -5]
