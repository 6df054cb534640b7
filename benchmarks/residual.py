"""A correction to each plant's PI loop, learned with nothing but `base`: cost over PI's while learning, and after."""

import itertools
import json
import time

import numpy as np
import tyro

import supple
from benchmarks.keeping import FOLDER, store
from benchmarks.plant import FIRST_TUNING_SEED, Numbered, _with_plants
from benchmarks.plants import LENGTH, PLANTS, episodes, score

RESULTS = FOLDER / "residual.json"
LOOPS = {
    "tank": supple.PI(0, 2, kp=150, ki=12, start=600),
    "reactor": supple.PI(0, 2, kp=-200, ki=-20, start=300),
    "motor": supple.PI(0, 2, kp=32, ki=1, start=0.3),
}
OFFSET = 0.1  # of the action's range


def disturbed(env):
    """The actuator delivers less than it is asked for, which no training episode has shown."""
    space, step = env.action_space, env.step
    env.step = lambda action: step(np.maximum(action - OFFSET * (space.high - space.low), space.low))
    return env


def one_run(name, seed, steps, settings, count):
    plant, first = PLANTS[name], FIRST_TUNING_SEED + 1000 * seed
    judge, env, started = plant.make(), Numbered(plant.make(), first), time.process_time()
    agent = supple.Agent(env, base=LOOPS[name], seed=seed, threads=1, progress=False, **settings).learn(steps)
    result = {"seconds": time.process_time() - started}
    own, of_pi = env.returns[: steps // LENGTH], episodes(judge, plant.pi, steps // LENGTH, first)[..., 4].sum(1)
    ratios = np.divide(*(np.convolve(returns, np.ones(10), "valid") for returns in (own, of_pi)))
    result |= {"worst_10_episodes": ratios.max(), "every_10_episodes": ratios[::10].round(2).tolist()}
    for prefix, where in (("", judge), ("disturbed_", disturbed(plant.make()))):
        learned, pi = score(where, agent.predict, count), score(where, plant.pi, count)
        result |= {prefix + key.replace("return", "cost"): learned[key] / pi[key] for key in pi}
    return result


def run(
    plants: tuple[str, ...] = tuple(PLANTS),
    seeds: tuple[int, ...] = (41, 42, 43),
    steps: int = 20_000,
    episodes: int = 20,
    settings: str = "{}",
) -> None:
    """Each figure but `seconds` is a ratio to PI's on the same episodes, so below 1 is better. `settings` is JSON."""
    if set(plants) != {"tank"}:
        _with_plants("benchmarks.residual")
    for name, seed in itertools.product(plants, seeds):
        result = one_run(name, seed, steps, json.loads(settings), episodes)
        if settings == "{}":
            store(RESULTS, f"{name}, {steps} steps", str(seed), result)
        print(name, seed, {key: np.round(value, 2).tolist() for key, value in result.items()}, flush=True)


if __name__ == "__main__":
    tyro.cli(run)
