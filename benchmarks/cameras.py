"""Learning from a camera of 64 × 64 × 3. `python -m benchmarks.cameras {updates,pendulum,reach,sb3}`

`updates` times the update at the full size, in turns with release 0.1. `pendulum` and `reach` learn at the defaults.
`sb3` gives Stable-Baselines3's SAC ten times as long as the pendulum took. Seconds count from the making of the agent.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from typing import Literal

import gymnasium
import numpy as np
import torch
import tyro

import supple
from benchmarks.keeping import FOLDER, store, stored
from benchmarks.peers import released_source
from examples.camera_tasks import CameraPendulum, CameraReach

RESULTS = FOLDER / "cameras.json"
SWUNG_UP, REACHED = -200, 0.9
UPDATES = """
import sys, time, supple
from examples.camera_tasks import CameraPendulum
full = {"images": dict(supple.Config().images)}
settings = {"learning_starts": 200, "num_envs": 1, "eval_every": 0, "progress": False, "device": "cpu"}
agent = supple.Agent(CameraPendulum, history=2, threads=int(sys.argv[1]), **settings, **full).learn(216)
for line in sys.stdin:
    wall, processor = time.perf_counter(), time.process_time()
    agent.learn(32)
    print(8 / (time.perf_counter() - wall), 8 / (time.process_time() - processor), flush=True)
"""


def updates(threads, turns=25):
    """Medians of the updates a second, by the wall clock and by processor time."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    paths = {"released": {"PYTHONPATH": str(released_source())}, "now": {}}
    command = [sys.executable, "-c", UPDATES, str(threads)]
    sides = {name: subprocess.Popen(command, env=os.environ | own, **pipes) for name, own in paths.items()}
    rates = {name: [] for name in sides}
    for _ in range(turns):
        for name, process in sides.items():
            print(file=process.stdin, flush=True)
            rates[name].append(list(map(float, process.stdout.readline().split())))
    for process in sides.values():
        process.communicate()
    clocks = ("wall", "processor")
    return {name: dict(zip(clocks, np.median(own, 0).round(1).tolist(), strict=True)) for name, own in rates.items()}


def learn(env, is_done, seed, most_steps, settings):
    """It is judged every 2,000 steps on 20 episodes, and then on 50 others. That time is not counted."""
    wall, processor, curve = time.perf_counter(), time.process_time(), []
    with supple.Agent(env, seed=seed, progress=False, eval_every=0, device="cpu", **settings) as agent:
        while agent.learn(2000).step_count <= most_steps:
            result = {"wall": time.perf_counter() - wall, "processor": time.process_time() - processor}
            first = supple.evaluate(agent.policy, env, episodes=20, seed=1000, num_envs=20)
            curve.append([round(first.mean_return, 1), first.success_rate])
            print(agent.step_count, round(result["processor"]), curve[-1], flush=True)
            if is_done(first) and is_done(supple.evaluate(agent.policy, env, episodes=50, seed=2000, num_envs=25)):
                return {name: round(x, 1) for name, x in result.items()} | {"steps": agent.step_count}
            wall, processor = time.perf_counter() - result["wall"], time.process_time() - result["processor"]
    return {"steps": None, "curve": curve}


def sb3(seed, seconds):
    from stable_baselines3 import SAC

    def stacked():
        frames = gymnasium.wrappers.FrameStackObservation(CameraPendulum(), 2)
        return gymnasium.wrappers.ReshapeObservation(
            gymnasium.wrappers.TransformObservation(
                frames, lambda x: x.transpose(0, 3, 1, 2), gymnasium.spaces.Box(0, 255, (2, 3, 64, 64), np.uint8)
            ),
            (6, 64, 64),
        )

    started, model = time.perf_counter(), SAC("CnnPolicy", stacked(), buffer_size=20_000, seed=seed, device="cpu")
    model.learn(10**6, lambda *_: time.perf_counter() - started < seconds)
    result = supple.evaluate(lambda obs: model.predict(obs, deterministic=True)[0], stacked, episodes=5, seed=1000)
    return {"wall": seconds, "steps": model.num_timesteps, "return": round(result.mean_return)}


def main(
    part: Literal["updates", "pendulum", "reach", "sb3"],
    /,
    seeds: tuple[int, ...] = (11, 12, 13),
    threads: int = 2,
    most_steps: int = 100_000,
    seconds: float | None = None,
    settings: str = "{}",
):
    """`settings` is JSON for the agent, and with any nothing is stored. `seconds` is the time that `sb3` gets."""
    torch.set_num_threads(threads)
    own = json.loads(settings) | {"threads": threads}
    for seed in [f"{threads} threads"] if part == "updates" else seeds:
        if part == "updates":
            result = updates(threads)
        elif part == "sb3":
            ours = statistics.median(run["wall"] for run in stored(RESULTS)["pendulum"].values())
            result = sb3(seed, seconds or 10 * ours)
        elif part == "pendulum":
            result = learn(CameraPendulum, lambda x: x.mean_return >= SWUNG_UP, seed, most_steps, {"history": 2} | own)
        else:
            result = learn(CameraReach, lambda x: x.success_rate >= REACHED, seed, most_steps, own)
        print(part, seed, result, flush=True)
        if settings == "{}":
            store(RESULTS, part, seed, result | {"threads": threads})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
