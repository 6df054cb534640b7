"""A list of varying length as the observation: point at the most valuable of up to five objects."""

import gymnasium
import numpy as np
from gymnasium import spaces

import supple


class PickTheBest(gymnasium.Env):
    """Each object is (position, worth). The reward is minus the distance from the best one; with none, from 0.

    Ignoring the list scores −0.42. Aiming at the objects' mean position scores −0.28. This scores about −0.08.
    """

    observation_space = spaces.Sequence(spaces.Box(-1, 1, (2,), np.float32), stack=True)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.objects = self.np_random.uniform(-1, 1, (self.np_random.integers(6), 2)).astype(np.float32)
        return self.objects, {}

    def step(self, action):
        best = self.objects[self.objects[:, 1].argmax(), 0] if len(self.objects) else 0.0
        return self.objects, -abs(float(action[0] - best)), True, False, {}


def main():
    agent = supple.Agent(PickTheBest, num_envs=8, max_length=5, recurrent={"size": 32}).learn(16_000)
    print(f"Mean return: {agent.evaluate(300).mean_return:.2f}")


if __name__ == "__main__":
    main()
