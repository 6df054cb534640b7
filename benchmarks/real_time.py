"""Learning on a pendulum that moves on in wall-clock time: the gaps between its commands, and the time to balance it.

The gaps need an idle machine: `python -m benchmarks.real_time gaps --seconds 600 --hertz 50`.
"""

import math
import os
import tempfile
import time

import gymnasium
import numpy as np
import tyro
from gymnasium import spaces

import supple
from benchmarks.keeping import FOLDER, store

RESULTS = FOLDER / "real_time.json"
EPISODE_SECONDS, RESET_SECONDS, TICK = 10, 1.0, 0.005
UPRIGHT, FOR_SECONDS, IN_A_ROW = 0.25, 3, 3  # rad, at an episode's end, in that many episodes


class Pendulum(gymnasium.Env):
    """Gymnasium's pendulum, which starts hanging. A step reads the sensors and sets the torque, and does not wait.

    So a torque shows only in the next step's reading, and the observation includes it.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)
    action_space = spaces.Box(-2, 2, (1,), np.float32)

    def __init__(self, hertz=50, is_real=True, mass=1.0, length=1.0):
        self.period, self.is_real, self.mass, self.length = 1 / hertz, is_real, mass, length
        self.times, self.balanced = [], []  # of each episode's steps; and for each, when it ended and how

    def observe(self):
        return np.float32([math.cos(self.angle), math.sin(self.angle), self.speed, self.torque])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        time.sleep(RESET_SECONDS * self.is_real)
        self.angle, self.speed, self.torque = math.pi + self.np_random.uniform(-0.2, 0.2), 0.0, 0.0
        self.now, self.upright_for = time.perf_counter(), 0
        self.times.append([])
        return self.observe(), {}

    def step(self, action):
        now = time.perf_counter() if self.is_real else self.now + self.period
        self.move(now - self.now)
        self.now, self.torque = now, float(action[0])
        self.times[-1].append(now)
        off = math.remainder(self.angle, 2 * math.pi)
        self.upright_for = (self.upright_for + self.period) * (abs(off) < UPRIGHT)
        if is_over := len(self.times[-1]) >= EPISODE_SECONDS / self.period:
            self.balanced.append((now - self.times[0][0], self.upright_for >= FOR_SECONDS))
        return self.observe(), -(off**2 + 0.1 * self.speed**2 + 0.001 * self.torque**2), False, is_over, {}

    def move(self, seconds):
        for _ in range(ticks := math.ceil(seconds / TICK)):
            push = 15 / self.length * math.sin(self.angle) + 3 / (self.mass * self.length**2) * self.torque
            self.speed = min(max(self.speed + push * seconds / ticks, -8), 8)
            self.angle += self.speed * seconds / ticks

    def minutes_to_balance(self):
        """Until the end of the first of `IN_A_ROW` training episodes that end upright, resets included."""
        for first in range(len(self.balanced) - IN_A_ROW + 1):
            if all(is_up for _, is_up in self.balanced[first : first + IN_A_ROW]):
                return self.balanced[first][0] / 60
        return None

    def gaps(self):
        gaps = np.concatenate([np.diff(times) for times in self.times])
        within = float(np.mean(np.abs(gaps - self.period) < 0.002))
        return {"steps": len(gaps), "largest_gap_in_periods": gaps.max() / self.period, "share_within_2_ms": within}


class UntilBalanced(supple.Callback):
    def on_episode(self, run, event):
        if run.env.minutes_to_balance() is not None:
            run.stop()


def gaps(seconds: float = 600, hertz: int = 50, recipe: str = "frugal", checkpoints: int = 10) -> None:
    """From an empty cache, with a run folder."""
    env, steps = Pendulum(hertz), int(seconds * hertz * EPISODE_SECONDS / (EPISODE_SECONDS + RESET_SECONDS))
    load = os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SUPPLE_CACHE_DIR"] = f"{folder}/cache"
        settings = {"control_period": 1 / hertz, "safe_action": 0, "checkpoint_every": steps // checkpoints}
        with supple.Agent(env, recipe, run_dir=f"{folder}/run", progress=False, **settings) as agent:
            last = agent.learn(steps).history()[-1]
    env.times[-1] = env.times[-1][:-1]  # the safe action waits for no beat
    result = env.gaps() | {name: last.get(name) for name in ("time/updates_behind", "train/n_updates")}
    result |= {"minutes_to_balance": env.minutes_to_balance(), "load_before": load}
    store(RESULTS, "gaps", f"{hertz} Hz, {seconds:g} s, {recipe}", result)
    print(result)


def learn(
    from_simulator: bool = False,
    mass: float = 0.6,
    length: float = 0.8,
    seed: int = 1,
    minutes: float = 10,
    recipe: str = "sprint",
) -> None:
    """With `from_simulator`, the base is a policy for a pendulum of that `mass` and `length`, and not of 1 and 1.

    Where `base_alone_balances` is 1, the time shows only that learning does not upset the base.
    """
    result, base = {}, None
    if from_simulator:
        simulator = Pendulum(is_real=False, mass=mass, length=length)
        base = supple.Agent(simulator, "frugal", seed=seed, threads=1, progress=False)
        alone = Pendulum(is_real=False)
        result["base_alone_return"] = supple.evaluate(base.learn(10_000), alone).mean_return
        result["base_alone_balances"] = float(np.mean([is_up for _, is_up in alone.balanced]))
    env = Pendulum()
    settings = {"control_period": 0.02, "safe_action": 0, "base": base, "seed": seed, "progress": False}
    agent = supple.Agent(env, recipe, callbacks=[UntilBalanced()], **settings).learn(int(minutes * 60 * 50))
    result |= {"minutes_to_balance": env.minutes_to_balance(), "last_return": agent.metrics["rollout/ep_rew_mean"][-1]}
    origin = f"from a simulator with mass {mass} and length {length}" if from_simulator else "from nothing"
    store(RESULTS, origin, f"{recipe}, seed {seed}", result)
    print(result, env.gaps())


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"gaps": gaps, "learn": learn})
