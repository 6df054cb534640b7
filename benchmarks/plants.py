"""Three plants that hold a set point, each with a PI loop. Two come from other packages, and need `peers.PLANTS`."""

from collections.abc import Callable
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from benchmarks.tasks import Tank, tank_pi

LENGTH = 100  # steps of an episode. The set point jumps halfway through


class Borrowed(gymnasium.Env):
    """Another package's simulator under the tank's rules: noisy readings, the set point, and −error as reward."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def observe(self):
        return np.append(self.np_random.normal(self.readings, self.NOISE), self.set_point).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.set_point, self.t = self.np_random.uniform(*self.SET_POINTS), 0
        self.readings = self.restart()
        return self.observe(), {}

    def step(self, action):
        self.readings, self.t = self.simulate(np.asarray(action, np.float64)), self.t + 1
        error = float(abs(self.set_point - self.readings[0]))
        if self.t == LENGTH // 2:
            self.set_point = self.np_random.uniform(*self.SET_POINTS)
        return self.observe(), -error, False, self.t == LENGTH, {"error": error}


class Reactor(Borrowed):
    """pcgym's stirred tank. Its jacket's temperature, in K, sets a concentration, in mol/l. It also shows its own."""

    NOISE, SET_POINTS = (2e-4, 0.05), (0.85, 0.90)
    action_space = spaces.Box(295, 302, (1,), np.float32)

    def __init__(self):
        import pcgym

        bounds = {"low": np.array([0.7, 300, 0.8]), "high": np.array([1, 350, 0.9])}
        self.simulator = pcgym.make_env(
            {"model": "cstr", "N": LENGTH + 2, "tsim": 0.2 * (LENGTH + 2), "SP": {"Ca": [0.87] * (LENGTH + 2)}}
            | {"o_space": bounds, "a_space": {"low": np.array([295.0]), "high": np.array([302.0])}}
            | {"x0": np.array([0.877, 324.5, 0.87]), "normalise_a": False, "normalise_o": False}
        )

    def restart(self):
        return self.simulator.reset()[0][:2]

    def simulate(self, action):
        return self.simulator.step(action)[0][:2]


class Motor(Borrowed):
    """gym-electric-motor's series DC motor. A duty cycle sets its current, as a share of the limit."""

    NOISE, SET_POINTS = (1e-3, 1e-3), (0.1, 0.5)
    action_space = spaces.Box(0, 1, (1,), np.float32)

    def __init__(self):
        import gym_electric_motor

        self.simulator = gym_electric_motor.make(
            "Cont-CC-SeriesDc-v0", state_filter=["i", "u"], visualization=(), constraints=(), tau=2e-4
        )

    def restart(self):
        return self.simulator.reset(seed=0)[0][0]

    def simulate(self, action):
        return self.simulator.step(action)[0][0]


def pi_loop(env, gain, rate, bias):
    """In the shape of `predict`. Its integral rests while the action is at a limit."""
    low, high = env.action_space.low[0], env.action_space.high[0]

    def act(obs, integral=None):
        error, integral = obs[2] - obs[0], bias if integral is None else integral
        wanted = integral + gain * error
        return np.float32([np.clip(wanted, low, high)]), integral + rate * error * (low < wanted < high)

    return act


class Plant(NamedTuple):
    make: Callable
    pi: Callable


# The borrowed plants' gains have the best return on a grid: `python -m benchmarks.plant tune`.
PLANTS = {
    "tank": Plant(Tank, tank_pi),
    "reactor": Plant(Reactor, pi_loop(Reactor, -200, -20, 300)),
    "motor": Plant(Motor, pi_loop(Motor, 32, 1, 0.3)),
}


def episodes(env, predict, count, seed, noise=0.0):
    """[episode, step, (three readings, action, reward)]. `noise` is a share of the action's range."""
    low, high, random = env.action_space.low, env.action_space.high, np.random.default_rng(seed)
    rows = np.zeros((count, LENGTH, 5))
    for episode in range(count):
        obs, state = env.reset(seed=seed + episode)[0], None
        for t in range(LENGTH):
            action, state = predict(obs, state)
            action = random.normal(action, noise * (high - low)).clip(low, high).astype(np.float32)
            rows[episode, t, :4] = *obs, *action
            obs, rows[episode, t, 4], *_ = env.step(action)
    return rows


def score(env, predict, count=20):
    """The mean return; and over the last 15 steps at each set point, the mean error and the action's mean change."""
    rows, settled = episodes(env, predict, count, seed=10**6), np.r_[35:50, 85:100]
    action, reward = rows[..., 3], rows[..., 4]
    jitter = np.abs(action[:, settled] - action[:, settled - 1]).mean()
    return {"return": reward.sum(1).mean(), "settled_error": -reward[:, settled].mean(), "jitter": jitter}
