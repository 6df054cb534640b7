"""Ordinary mistakes, each planted in three environments, and sound environments in which none should be found."""

from collections import deque
from functools import partial
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from benchmarks.tasks import Puck, Tank


class Changed(gymnasium.Wrapper):
    """`change` takes what `step` returns, less `info`, and gives it back."""

    def __init__(self, env, change):
        super().__init__(env)
        self.change = change

    def step(self, action):
        *result, info = self.env.step(action)
        return *self.change(*result), info


def with_observation(env, change):
    size = len(change(np.zeros(env.observation_space.shape)))
    space = spaces.Box(-np.inf, np.inf, (size,), np.float32)
    return wrappers.TransformObservation(env, lambda obs: np.float32(change(obs)), space)


def stuck_sensor(env):
    return with_observation(env, lambda obs: np.r_[0.5, obs[1:]])


def frozen_observation(env):
    return with_observation(env, np.ones_like)


def wrong_units(env):
    """The space is right for the readings, which then come in thousandths."""
    reach = np.full(env.observation_space.shape, 400, np.float32)
    return wrappers.TransformObservation(env, lambda obs: np.float32(1000 * obs), spaces.Box(-reach, reach))


def disconnected(env):
    return wrappers.TransformAction(env, np.zeros_like, env.action_space)


def dead_joint(env):
    return wrappers.TransformAction(env, lambda action: np.r_[action[:-1], 0], env.action_space)


def widened(env, clips):
    low, high = env.action_space.low, env.action_space.high
    passed = (lambda action: action.clip(low, high)) if clips else (lambda action: action)
    return wrappers.TransformAction(env, passed, spaces.Box(1000 * low, 1000 * high))


def no_reward(env):
    return wrappers.TransformReward(env, lambda _: 0.0)


def endless(env):
    return Changed(env.unwrapped, lambda obs, reward, *_: (obs, reward, False, False))


def done_for_both(env):
    return Changed(env, lambda obs, reward, terminated, truncated: (obs, reward, terminated or truncated, False))


def swapped_flags(env):
    return Changed(env, lambda obs, reward, terminated, truncated: (obs, reward, False, terminated or truncated))


def costs_only(env):
    """The tank also stops when it overheats, and the others have no bonus for staying up."""
    if isinstance(env, Tank):
        return Changed(env, lambda obs, reward, _, truncated: (obs, reward, bool(obs[0] > 335), truncated))
    return Changed(env, lambda obs, _, *flags: (obs, -abs(float(obs[1])), *flags))


def without(env, entries):
    return with_observation(env, lambda obs: np.delete(obs, entries))


class Delayed(gymnasium.Wrapper):
    def reset(self, **arguments):
        self.queue = deque([np.zeros(self.action_space.shape, np.float32)] * 2)
        return self.env.reset(**arguments)

    def step(self, action):
        self.queue.append(action)
        return self.env.step(self.queue.popleft())


class Unseeded(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(options=options)


def sensor_drops_out(env):
    return with_observation(env, lambda obs: np.where(int(1e4 * obs[0]) % 97 == 1, np.nan, obs))


def huge_penalty(env):
    return Changed(env, lambda obs, reward, *flags: (obs, -1e9 if int(1e4 * obs[0]) % 97 == 1 else reward, *flags))


def noisy(env, share):
    """Sensor noise, as a share of each entry's spread under random actions."""
    env.reset(seed=0), env.action_space.seed(0)
    rows = []
    for _ in range(500):
        obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
        rows.append(obs)
        if terminated or truncated:
            env.reset()
    spread = share * np.std(rows, 0)
    return with_observation(env, lambda obs: env.np_random.normal(obs, spread))


def make(name, change=None, **arguments):
    own = {"Tank": Tank, "Puck": lambda: wrappers.FlattenObservation(wrappers.FilterObservation(Puck(), ["policy"]))}
    env = own[name](**arguments) if name in own else gymnasium.make(name, **arguments)
    return env if change is None else change(env)


class Case(NamedTuple):
    kind: str
    code: str
    env: str
    change: object = None
    settings: dict | None = None  # a mistake in these shows only in training


TANK, PENDULUM, HOPPER, REACHER, POLE = "Tank", "Pendulum-v1", "Hopper-v5", "Reacher-v5", "InvertedPendulum-v5"
USUAL, FALLING = (TANK, PENDULUM, HOPPER), (POLE, HOPPER, "CartPole-v1")
UNSTABLE = {"recipe": "ddpg", "gamma": 0.999, "tau": 1, "actor.hidden": (32, 32), "critic.hidden": (32, 32)}
KINDS = [
    ("a stuck sensor", "constant_observation", USUAL, stuck_sensor),
    ("an observation that is never updated", "constant_observation", USUAL, frozen_observation),
    ("readings in the wrong units", "outside_space", USUAL, wrong_units),
    ("a disconnected actuator", "action_has_no_effect", USUAL, disconnected),
    ("one dead joint", "action_has_no_effect", (REACHER, HOPPER, "Swimmer-v5"), dead_joint),
    ("bounds 1,000 times too wide", "bounds_too_wide", (PENDULUM, HOPPER), partial(widened, clips=True)),
    ("bounds 1,000 times too wide", "bounds_too_wide", (TANK,), partial(widened, clips=False)),
    ("a reward that is always 0", "constant_reward", USUAL, no_reward),
    ("no time limit", "no_time_limit", (TANK, PENDULUM, REACHER), endless),
    ("the time limit as `terminated`", "time_limit_as_termination", (TANK, PENDULUM, REACHER), done_for_both),
    ("a fall as `truncated`", "termination_as_time_limit", FALLING, swapped_flags),
    ("only costs, and a way to end", "ending_pays", (TANK, POLE, HOPPER), costs_only),
    ("the goal is not observed", "hidden_state", (TANK,), partial(without, entries=[2])),
    ("the goal is not observed", "hidden_state", (REACHER,), partial(without, entries=[4, 5, 8, 9])),
    ("the goal is not observed", "hidden_state", ("Puck",), partial(without, entries=[2, 3])),
    ("velocities are not observed", "hidden_state", (PENDULUM,), partial(without, entries=[2])),
    ("velocities are not observed", "hidden_state", (HOPPER,), partial(without, entries=range(5, 11))),
    ("velocities are not observed", "hidden_state", ("CartPole-v1",), partial(without, entries=[1, 3])),
    ("actions arrive two steps late", "hidden_state", (TANK, PENDULUM, REACHER), Delayed),
    ("the seed is ignored", "not_seeded", USUAL, Unseeded),
    ("a sensor that gives NaN", "not_finite", USUAL, sensor_drops_out),
    ("a penalty of a billion", "reward_spikes", USUAL, huge_penalty),
]
CASES = [Case(kind, code, env, change) for kind, code, envs, change in KINDS for env in envs] + [
    Case(kind, code, env, None, settings)
    for kind, code, settings in [
        ("one critic with no lagging target", "value_overestimated", UNSTABLE | {"critic.lr": 3e-3, "batch_size": 64}),
        (
            "raw inputs and a high rate",
            "saturated_actions",
            UNSTABLE | {"actor.lr": 0.1, "tau": 0.005, "batch_size": 64},
        ),
    ]
    for env in USUAL
]

SOUND = {
    **{name: name for name in ("Pendulum-v1", "CartPole-v1", "Acrobot-v1", "MountainCarContinuous-v0", "Taxi-v4")},
    **{name: name for name in ("Hopper-v5", "HalfCheetah-v5", "Ant-v5", "Reacher-v5", "Swimmer-v5", "Pusher-v5", POLE)},
    **{name: f"envpool:{name}" for name in ("LunarLanderContinuous-v3", "BipedalWalker-v3", "CheetahRun-v1")},
    **{name: f"envpool:{name}" for name in ("ReacherHard-v1", "AcrobotSwingup-v1", "FingerTurnHard-v1")},
    "Pendulum-v1, 10% noise": partial(make, PENDULUM, partial(noisy, share=0.1)),
    "Pendulum-v1, 10 times as slow": partial(make, PENDULUM, lambda env: setattr(env.unwrapped, "dt", 0.005) or env),
}
KEPT_OUT = {
    **{name: name for name in ("Walker2d-v5", "Humanoid-v5", "InvertedDoublePendulum-v5", "FrozenLake8x8-v1")},
    **{name: f"envpool:{name}" for name in ("LunarLander-v3", "CartpoleSwingup-v1", "FishSwim-v1", "WalkerWalk-v1")},
    "Reacher-v5, 20% noise": partial(make, REACHER, partial(noisy, share=0.2)),
    "HalfCheetah-v5, 5 times as slow": partial(make, "HalfCheetah-v5", frame_skip=1),
}
OWN = {
    "Tank": Tank,
    "Tank, 1 K of noise": partial(Tank, noise=1),
    "Tank, 50 times as slow, 0.2 K of noise": partial(Tank, noise=0.2, seconds=0.1, length=1000),
}
