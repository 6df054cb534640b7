"""Sampling in two phases: `draw` holds all the randomness, and `gather` takes any batch's slice of it."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from supple.data import leaves, map_tensors
from supple.replay.indices import Uniform
from tests.support.agents import tiny, trainer_of
from tests.support.envs import UNIT, Sampled

SEEING = spaces.Dict({"state": UNIT, "view": spaces.Box(0, 255, (8, 8, 3), np.uint8)})


@pytest.mark.parametrize(
    "settings",
    [
        {"history": 2, "n_step": 3, "replay.recency": 1, "symmetry": [lambda obs, action: (obs, -action)]},
        {"recurrent": {"memory": True, "size": 3, "length": 2, "burn_in": 1}},
    ],
)
def test_batches_gathered_one_by_one_are_those_sampled_together(settings):
    env = Sampled(SEEING, UNIT)
    agent = tiny(env, images={"channels": [2], "features": 3}, updates_per_step=0, **settings).learn(30)
    observations = [env.observe() for _ in range(3)]
    agent.add_demonstrations(
        [{"observations": observations, "actions": [[1], [0]], "rewards": [1, 2], "terminations": [False, True]}]
    )
    replay = trainer_of(agent).replay
    before = replay.random.state_dict()
    together = replay.sample(3)
    replay.random.load_state_dict(before)
    draws = replay.draw(3)
    drawn = replay.random.generator.get_state()
    for index, expected in enumerate(together):
        batch = replay.gather(map_tensors(lambda numbers, index=index: numbers.chunk(3, -1)[index], draws))
        assert all(torch.equal(*pair) for pair in zip(leaves(batch), leaves(expected), strict=True))
    assert torch.equal(replay.random.generator.get_state(), drawn)


@pytest.mark.parametrize("overlap", [False, True])
def test_indices_that_want_them_get_the_errors_of_each_update_of_the_critics(overlap, monkeypatch):
    errors = []
    monkeypatch.setattr(Uniform, "wants_errors", True)
    monkeypatch.setattr(Uniform, "take_errors", lambda self, error: errors.append(error))
    tiny(Sampled, overlap=overlap, critic={"delay": 2}).learn(32)
    assert [error.shape for error in errors] == [(16,)] * 3
    assert all((error > 0).all() for error in errors)
