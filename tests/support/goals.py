"""A goal environment whose every step can be checked by hand."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support.envs import UNIT


class Line(gymnasium.Env):
    """It walks one cell every `pace` steps from 100·episode, and never reaches its goal of −1.

    The observation is (episode, t). Odd episodes end in a fall, and even ones time out.
    """

    observation_space = spaces.Dict(
        {
            "observation": spaces.Box(0, np.inf, (2,), np.float32),
            "achieved_goal": spaces.Box(-1, np.inf, (1,), np.float32),
            "desired_goal": spaces.Box(-1, np.inf, (1,), np.float32),
        }
    )
    action_space = UNIT

    def __init__(self, length=6, pace=1):
        self.length, self.pace, self.episode = length, pace, -1

    def achieved(self, episode, t):
        return 100 * episode + t // self.pace

    def observe(self):
        values = [self.episode, self.t], [self.achieved(self.episode, self.t)], [-1]
        names = "observation", "achieved_goal", "desired_goal"
        return {name: np.array(value, np.float32) for name, value in zip(names, values, strict=True)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        ended = self.t == self.length
        return self.observe(), -1.0, ended and self.episode % 2 == 1, ended, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal).any(-1).astype(float)


class EndingLine(Line):
    """Reaching the goal ends an episode. As in gymnasium-robotics' mazes, that is judged for one goal at a time."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) == 0)
