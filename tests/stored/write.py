"""Writes a run, a checkpoint and policies of today's format into a new folder beside this file.

    python -m tests.stored.write NAME

Add a folder when a release changes what is stored. Once released, a folder is never changed or removed.
"""

import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import supple
from tests.support.agents import tiny
from tests.support.durability import EpisodeCounter
from tests.support.envs import Sampled

SMALL = {
    "actor": {"hidden": (4,), "zero_head": False, "activation": "tanh"},  # so that every input shows in the action
    "critic": {"hidden": (4,)},
    "replay": {"capacity": 64},
}
MIXED = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(-2, 2, (2,)), spaces.Discrete(3, start=1)]),
    camera=spaces.Box(0, 255, (16, 16, 1), np.uint8),
    critic=spaces.MultiBinary(2),
    nearby=spaces.Sequence(spaces.Box(-1, 1, (2,))),
)


def mixed_env():
    return Sampled(MIXED, spaces.Box(np.float32([-4, 15]), np.float32([4, 60])))


def observations(name):
    """Fixed numbers, because another release of NumPy or Gymnasium may draw others."""
    waves = np.sin(np.arange(4 * 256, dtype=np.float64)).reshape(4, 256)
    if name == "run":
        return list(waves[:, :3])
    return [
        {
            "arm": (wave[:2], 1 + t % 3),
            "camera": (np.arange(256) * (t + 3) % 256).astype(np.uint8).reshape(16, 16, 1),
            "critic": np.array([t % 2, 1]),
            "nearby": tuple(wave[: 2 * t].reshape(t, 2)),
        }
        for t, wave in enumerate(waves)
    ]


def actions(policy, name):
    state, taken = None, []
    for obs in observations(name):
        action, state = policy.predict(obs, state)
        taken.append(action.tolist())
    return taken


def values(agent, name, taken):
    return [agent.value(obs, np.array(action)).tolist() for obs, action in zip(observations(name), taken, strict=True)]


def main(folder):
    folder.mkdir()
    options = {"num_envs": 2, "steps": 60, "log_every": 20, "eval_every": 40, "eval_episodes": 1}
    options |= {"env_kwargs": {"max_episode_steps": 13}, "callbacks": [EpisodeCounter()], "run_dir": folder / "run"}
    with tiny("Pendulum-v1", "sprint", **options, **SMALL) as run:
        run.learn(40)
    parts = {"images": {"channels": (2, 2), "features": 2}, "recurrent": {"size": 3, "length": 2, "burn_in": 1}}
    mixed = tiny(mixed_env(), "recurrent_sac", max_length=8, **parts, **SMALL).learn(30)
    mixed.save(folder / "checkpoint")
    mixed.policy.save(folder / "policy.safetensors")

    expected = {"written by": {"supple": supple.__version__, "gymnasium": gymnasium.__version__}}
    for name, agent in (("run", run), ("checkpoint", mixed)):
        taken = actions(agent, name)
        buffer = agent._trainer.replay.buffer
        rewards = buffer.reward[: buffer.slots][buffer.is_transition[: buffer.slots]].sum().item()
        expected[name] = {"actions": taken, "values": values(agent, name, taken), "rewards in replay": rewards}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    for lock in folder.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    main(Path(__file__).parent / sys.argv[1])
