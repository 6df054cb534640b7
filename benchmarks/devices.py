"""Whole runs on the CPU and on CUDA, for `device="auto"` to choose by. `python -m benchmarks.devices [CASE ...]`

The simulator is on the CPU, costs next to nothing, and has the sizes of Ant-v5. Each run starts from empty caches.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
import tyro

import supple
from benchmarks.keeping import FOLDER, store
from supple.recipes import RECIPES

RESULTS = FOLDER / "devices.json"
OBSERVATIONS, ACTIONS = 105, 8
CASES = {  # by the size of an update
    "sprint": {"recipe": "sprint"},
    "frugal": {"recipe": "frugal"},
    "sac": {"recipe": "sac"},
    "sac-1024": {"recipe": "sac", "batch_size": 1024},
}


class Noise:
    def __init__(self, envs):
        boxes = (gymnasium.spaces.Box(-1, 1, (size,), np.float32) for size in (OBSERVATIONS, ACTIONS))
        self.spaces, self.envs, self.random = supple.Spaces(*boxes, envs), envs, np.random.default_rng(1)

    def reset(self, seed=None):
        return self.random.random((self.envs, OBSERVATIONS), np.float32)

    def step(self, action):
        obs, ended = self.reset(), self.random.random(self.envs) < 0.01
        return obs, obs[:, 0], ended, np.zeros_like(ended), obs, {}


def measure(settings, device, seconds):
    started, env = time.perf_counter(), Noise(RECIPES[settings["recipe"]].copies)
    agent = supple.Agent(env, **settings, device=device, steps=10**6, eval_every=0, progress=False)
    stretch = max(round(40 / agent.config.updates_per_step), agent.config.num_envs)
    agent.learn(agent.config.learning_starts + stretch)
    warm, steps = time.perf_counter(), 0
    while time.perf_counter() - warm < seconds:
        agent.learn(stretch)
        steps, stretch = steps + stretch, 2 * stretch
    return {"start_s": round(warm - started, 1), "steps_per_s": round(steps / (time.perf_counter() - warm))}


def main(cases: tuple[str, ...] = tuple(CASES), /, seconds: float = 2, only: str | None = None, out: Path = RESULTS):
    """`only` measures one case on that device, in this process."""
    if only:
        return print(json.dumps(measure(CASES[cases[0]], only, seconds)))
    machine = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
    for case in cases:
        for device in ("cpu", "cuda"):
            with tempfile.TemporaryDirectory() as cache:
                caches = {"SUPPLE_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
                command = [sys.executable, "-m", __spec__.name, case, "--seconds", str(seconds), "--only", device]
                figures = json.loads(subprocess.check_output(command, env=os.environ | caches))
            print(case, device, figures, flush=True)
            store(out, case, device, figures | machine)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
