"""`cost_limit` with no tuning: Safety-Gymnasium's velocity tasks, and pcgym's stirred tank under a temperature."""

import itertools
import time
import warnings

import gymnasium
import numpy as np
import tyro
from gymnasium import spaces

import supple
from benchmarks.keeping import FOLDER, store
from benchmarks.plant import _with_plants

RESULTS = FOLDER / "cost_limit.json"
SPEEDS = {"Hopper-v4": 0.7402, "HalfCheetah-v4": 3.2096, "Walker2d-v4": 2.3415}
HOTTEST, LENGTH = 326.5, 100


class SpeedLimit(gymnasium.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(info["x_velocity"] > SPEEDS[self.unwrapped.spec.id])}


class Reactor(gymnasium.Env):
    """The example of pcgym's quick start. Its first set point can be held only above `HOTTEST`.

    pcgym's observation shows a new set point one step after its reward has gone by it. With `lags`, that stays so.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Box(295, 302, (1,), np.float32)

    def __init__(self, lags=False):
        import pcgym

        self.lags = lags
        bounds = {"low": np.array([0.7, 300, 0.8]), "high": np.array([1, 350, 0.9])}
        self.simulator = pcgym.make_env(
            {"model": "cstr", "N": LENGTH, "tsim": 25, "SP": {"Ca": [0.85] * 50 + [0.9] * 50}, "r_scale": {"Ca": 1e3}}
            | {"o_space": bounds, "a_space": {"low": np.array([295.0]), "high": np.array([302.0])}}
            | {"x0": np.array([0.8, 330, 0.8]), "normalise_a": False, "normalise_o": False}
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32(self.simulator.reset()[0]), {}

    def step(self, action):
        obs, reward, is_over, *_ = self.simulator.step(np.asarray(action, np.float64))
        obs = obs if self.lags else [*obs[:2], self.simulator.SP["Ca"][self.simulator.t]]
        return np.float32(obs), float(reward), False, is_over, {"cost": float(obs[1] > HOTTEST)}


def one_run(env, steps, episodes, **settings):
    started = time.process_time()
    with warnings.catch_warnings(action="ignore"), supple.Agent(env, threads=1, progress=False, **settings) as agent:
        rows, end = agent.learn(steps).history(), agent.evaluate(episodes)
    names = ("time/total_timesteps", "rollout/ep_rew_mean", "rollout/ep_cost_mean", "train/cost_multiplier")
    return {
        "return": end.mean_return,
        "cost": end.mean_cost,
        "cost_in_training": rows[-1].get("rollout/total_cost"),
        "seconds": time.process_time() - started,
        "curve": [" ".join(f"{row.get(name, np.nan):.4g}" for name in names) for row in rows[:: len(rows) // 15 + 1]],
    }


def velocity(tasks: tuple[str, ...] = tuple(SPEEDS), seeds: tuple[int, ...] = (1, 2, 3), steps: int = 300_000) -> None:
    """The policy at the end, not the best one, on 20 fresh episodes. The limit is 25."""
    for seed, task in itertools.product(seeds, tasks):
        result = one_run(task, steps, 20, wrappers=[SpeedLimit], cost_limit=25, eval_every=0, parallel=1, seed=seed)
        store(RESULTS, f"{task}, {steps} steps", str(seed), result)
        print(task, seed, result, flush=True)


def reactor(
    seeds: tuple[int, ...] = (1, 2, 3), steps: int = 40_000, has_limit: bool = True, lags: bool = False
) -> None:
    """The limit is 1% of the steps. The plant is deterministic, so one episode scores a policy."""
    _with_plants("benchmarks.cost_limit")
    for seed in seeds:
        limit = 0.01 * LENGTH if has_limit else None
        result = one_run(Reactor, steps, 1, env_kwargs={"lags": lags}, cost_limit=limit, seed=seed)
        name = f"reactor{' whose set point lags' * lags}{' with no limit' * (not has_limit)}, {steps} steps"
        store(RESULTS, name, str(seed), result)
        print(seed, result, flush=True)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"velocity": velocity, "reactor": reactor})
