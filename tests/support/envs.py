"""Tiny environments with known answers."""

import gymnasium
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,), np.float32)


class Counter(gymnasium.Env):
    """The observation is (episode, t), and the reward 10·episode + t. Even episodes terminate, odd ones time out."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = UNIT

    def __init__(self, length=3):
        self.length, self.episode, self.t = length, -1, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return np.array([self.episode, self.t], np.float32), {}

    def step(self, action):
        self.t += 1
        ended, even = self.t == self.length, self.episode % 2 == 0
        obs = np.array([self.episode, self.t], np.float32)
        return obs, 10.0 * self.episode + self.t, ended and even, ended and not even, {"t": self.t}


class Constant(gymnasium.Env):
    """The same observation and reward at every step. With `limit=None` and no termination, episodes never end."""

    observation_space = UNIT
    action_space = UNIT

    def __init__(self, reward=1.0, limit=5, terminates=False):
        self.reward, self.limit, self.terminates = reward, limit, terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), self.reward, self.terminates, self.t == self.limit, {}


class Sampled(gymnasium.Env):
    """Random observations from any space. It fails on an action outside its own, and keeps those that it got."""

    def __init__(self, observation_space=None, action_space=None, length=7):
        self.observation_space = spaces.Box(-1, 1, (3,), np.float32) if observation_space is None else observation_space
        self.action_space = spaces.Box(-1, 1, (2,), np.float32) if action_space is None else action_space
        self.length, self.actions = length, []

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.t += 1
        return self.observe(), self.reward(action), False, self.t == self.length, {}

    def reward(self, action):
        return -float(
            np.square(spaces.flatten(self.action_space, action) if isinstance(action, dict | tuple) else action).sum()
        )
