"""Trains a Unitree Go1 to follow velocity commands on a CPU, exports its policy, and tests the exported file.

It needs the extras `envpool` and `onnx`. Run it again after an interruption, and it goes on.
"""

import time
from collections.abc import Callable
from pathlib import Path

import envpool
import numpy as np
import onnxruntime

import supple

SETTINGS, RUN = Path(__file__).with_suffix(".yaml"), Path("runs/quadruped")
EPISODES = 64
COMMAND, GYROSCOPE, VELOCITY = slice(45, 48), slice(48, 51), slice(57, 60)  # in `privileged_state`


def drive(act: Callable[[np.ndarray], np.ndarray]) -> str:
    """One episode in each of many copies of the task, with its own reward. Return alone would flatter standing."""
    robots = envpool.make("Go1JoystickFlatTerrain-v1", env_type="gymnasium", num_envs=EPISODES, seed=12345)
    obs, _ = robots.reset()
    running, falls, total, errors = np.ones(EPISODES, bool), 0, 0.0, []
    while running.any():
        command = obs["privileged_state"][:, COMMAND].copy()
        obs, reward, fallen, timed_out, _ = robots.step(act(obs["state"].astype(np.float32)))
        truth = obs["privileged_state"]
        planar = np.linalg.norm(command[:, :2] - truth[:, VELOCITY][:, :2], axis=1)
        turning = np.abs(command[:, 2] - truth[:, GYROSCOPE][:, 2])
        errors.append(np.stack([planar, turning], 1)[running])
        falls, total = falls + fallen[running].sum(), total + reward[running].sum()
        running &= ~(fallen | timed_out)
    planar, turning = np.concatenate(errors).mean(0)
    return f"{falls} of {EPISODES} fell, errors {planar:.2f} m/s and {turning:.2f} rad/s, return {total / EPISODES:.1f}"


def main():
    started = time.perf_counter()
    with supple.Agent(recipe=SETTINGS, run_dir=RUN, resume=True) as agent:
        agent.learn()
        print(f"Trained for {(time.perf_counter() - started) / 60:.1f} minutes.")
        agent.policy.export_onnx(RUN / "go1.onnx")
    session = onnxruntime.InferenceSession(RUN / "go1.onnx")
    print("Standing still:", drive(lambda state: np.zeros((len(state), 12))))
    print("Exported policy:", drive(lambda state: session.run(None, {"state": state})[0]))


if __name__ == "__main__":
    main()
