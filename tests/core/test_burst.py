"""The updates of a step as native calls on tensors that stay in place."""

import numpy as np
import pytest
import torch

from supple.accel.bound import Chain
from supple.core.burst import Bursts
from tests.support.agents import same_weights, tiny

EPISODE = {
    "observations": np.linspace(-1, 1, 33, dtype=np.float32).reshape(11, 3),
    "actions": np.linspace(-2, 2, 10, dtype=np.float32)[:, None],
    "rewards": np.arange(10.0),
    "terminations": np.zeros(10, bool),
}


def through_changes(agent):
    agent.learn(45)
    weight = agent.learner.actor.head.weight
    weight.data = weight.data * 0.5  # which moves it in memory
    agent.learn(30).add_demonstrations([EPISODE])
    agent.learn(30)._trainer.replay.set_backup(3, 0.9)
    return agent.learn(30)


@pytest.mark.parametrize(
    "settings",
    [
        {"overlap": True, "actor": {"delay": 2, "schedule": "linear"}, "steps": 200},
        {"critic": {"dropout": 0.1, "target_rule": "subset", "subset": 1}},
    ],
)
def test_it_learns_what_single_updates_do_through_every_change(settings, monkeypatch):
    settings = {"compile": True, "num_envs": 3, "updates_per_step": 0.9, "parallel": 1, **settings}
    starts, start = [], Chain.start
    monkeypatch.setattr(Chain, "start", lambda chain: (starts.extend(chain.calls[::2]), start(chain)))
    in_bursts = through_changes(tiny("Pendulum-v1", **settings))
    count = len(starts)
    assert count > 0.8 * in_bursts._trainer.updater.count > 80
    monkeypatch.setattr(Bursts, "can_take", lambda self, count: False)
    singly = through_changes(tiny("Pendulum-v1", **settings))
    assert len(starts) == count
    assert same_weights(in_bursts, singly)
    assert torch.equal(*(agent._trainer.updater.random.uniform(3) for agent in (in_bursts, singly)))
