"""Tasks with discrete, mixed and masked actions, whose answers are known."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support.envs import UNIT

CONVENTIONS = ("method", "info", "observation")


class Bandit(gymnasium.Env):
    """Each step shows a fresh context, and pays for the action alone. The best action earns 1."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)

    def observe(self):
        self.context = self.np_random.uniform(-1, 1, self.observation_space.shape).astype(np.float32)
        return self.context

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = self.reward(action)
        return self.observe(), reward, True, False, {}


class ModeAndValve(Bandit):
    """Each mode has its own best valve. At a half-open valve the first mode wins, and yet it is never the best."""

    action_space = spaces.Dict(mode=spaces.Discrete(3), valve=spaces.Box(0, 100, (1,)))
    BEST_VALVE = (50, 15, 85)

    def reward(self, action):
        mode, best = action["mode"], 1 + (self.context[0] > 0)
        height = 0.6 if mode == 0 else 1.0 if mode == best else 0.3
        return height - ((action["valve"][0] - self.BEST_VALVE[mode]) / 35) ** 2


class Lock(Bandit):
    """Of 125 combinations one pays, and the context says which of two."""

    action_space = spaces.MultiDiscrete([5, 5, 5])

    def reward(self, action):
        return float(action.tolist() == ([4, 0, 2] if self.context[0] > 0 else [1, 3, 3]))


class Switches(Bandit):
    """Thirty switches, each to follow the sign of one of six readings. Only pairs that are both right pay."""

    observation_space = spaces.Box(-1, 1, (6,), np.float32)
    action_space = spaces.MultiBinary(30)
    SOURCE, INVERTED = np.arange(30) % 6, np.arange(30) % 7 < 3

    def observe(self):
        self.context = self.np_random.choice(np.float32([-1, 1]), 6)
        return self.context

    def reward(self, action):
        is_right = (action > 0) == ((self.context[self.SOURCE] > 0) != self.INVERTED)
        return float(is_right.reshape(15, 2).all(1).mean())


class Masked(gymnasium.Env):
    """A random mask at each step, by one of the conventions. It fails on a forbidden action.

    The mask's array is reused, and an episode's last state may allow nothing.
    """

    def __init__(self, convention="info", action_space=None):
        self.action_space = spaces.Discrete(5, start=-1) if action_space is None else action_space
        self.convention, self.steps = convention, 0
        self.sizes = np.concatenate([np.ravel(sizes) for sizes, _ in _entries(self.action_space, None)])
        self.mask = np.ones(self.sizes.sum(), np.int8)
        both = spaces.Dict(observation=UNIT, action_mask=spaces.Box(0, 1, self.mask.shape, np.int8))
        self.observation_space = both if convention == "observation" else UNIT
        if convention == "method":
            self.action_masks = lambda: self.mask

    def show(self, is_over=False):
        self.mask[:] = self.np_random.random(len(self.mask)) < 0.4
        self.mask[self.sizes.cumsum() - 1 - self.np_random.integers(self.sizes)] = 1
        self.mask *= not is_over
        obs = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        obs = {"observation": obs, "action_mask": self.mask.copy()} if self.convention == "observation" else obs
        return obs, {"action_mask": self.mask} if self.convention == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, action):
        assert self.action_space.contains(action), action
        chosen = np.concatenate([np.ravel(index) for _, index in _entries(self.action_space, action)])
        is_forbidden = not self.mask[self.sizes.cumsum() - self.sizes + chosen].all()
        assert not is_forbidden, (action, self.mask)
        self.t, self.steps = self.t + 1, self.steps + 1
        terminated = bool(self.np_random.random() < 0.1)
        obs, info = self.show(terminated)
        return obs, float(chosen[0]), terminated, self.t == 6, info


def _entries(space, action):
    """The sizes of each discrete leaf's entries, and the indices that `action` chooses."""
    if isinstance(space, spaces.Dict):
        return [pair for key in space for pair in _entries(space[key], action and action[key])]
    if isinstance(space, spaces.Box):
        return []
    if isinstance(space, spaces.MultiBinary):
        return [(np.full(space.shape, 2), action)]
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return [(sizes, None if action is None else action - space.start)]


class MaskedChain(gymnasium.Env):
    """Four states and three actions. Each state forbids the action that would pay most."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(3)
    NEXT = np.array([[1, 2, 3], [2, 0, 3], [3, 1, 0], [0, 2, 1]])
    REWARD = np.array([[0.0, 0.3, 5], [5, 0.1, 0.6], [1, 5, 0], [0.2, 5, 5]])
    ALLOWED = REWARD < 5

    def action_masks(self):
        return self.ALLOWED[self.state]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.t = self.np_random.integers(4), 0
        return self.state, {}

    def step(self, action):
        reward, self.state, self.t = self.REWARD[self.state, action], self.NEXT[self.state, action], self.t + 1
        return self.state, reward, False, self.t == 3, {}

    @classmethod
    def soft_values(cls, gamma, alpha):
        """Q by value iteration, over the allowed actions."""
        q = np.zeros(cls.REWARD.shape)
        for _ in range(500):
            value = alpha * np.logaddexp.reduce(np.where(cls.ALLOWED, q / alpha, -np.inf), 1)
            q = cls.REWARD + gamma * value[cls.NEXT]
        return q
