"""Trains a Unitree Go1 to follow velocity commands on a CPU, exports its policy, and tests the exported file.

It needs the extras `envpool` and `onnx`. Run it again after an interruption, and it goes on.
"""

import time
import warnings
from collections.abc import Callable
from pathlib import Path

import envpool
import numpy as np
import onnxruntime

import supple

SETTINGS, RUN = Path(__file__).with_suffix(".yaml"), Path("runs/go1")
# The task's defaults. Its rewards pay for speed only near the command, so the robot begins with slow commands.
OWN_REWARDS = {"tracking_lin_vel_scale": 1.0, "tracking_ang_vel_scale": 0.5}
FULL = OWN_REWARDS | {"command_a0": 1.5, "command_a1": 0.8, "noise_level": 1.0}
GENTLE = OWN_REWARDS | {"command_a0": 0.7, "command_a1": 0.4, "noise_level": 0.0}
CHANGES = {"reward_scale": 5, "updates_per_step": 0.125, "temperature": {"entropy_ratio": 0.6}, "eval_every": 0}
STAGES = (  # up to which step, in which task, with which discount
    (400_000, GENTLE, 0.95),  # too short-sighted to fear a fall, the robot dares to move
    (1_100_000, GENTLE, 0.965),
    (2_200_000, FULL, 0.97),
)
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


def train(steps: int, task: dict[str, float], gamma: float) -> None:
    with supple.Agent(recipe=SETTINGS, run_dir=RUN, resume=True, env_kwargs=task, gamma=gamma, **CHANGES) as agent:
        if agent.step_count < steps:
            agent.learn(steps - agent.step_count)


def main():
    warnings.filterwarnings("ignore", "The environment cannot be put back")  # each stage is meant to start new episodes
    started = time.perf_counter()
    for stage in STAGES:
        train(*stage)
    print(f"Trained for {(time.perf_counter() - started) / 60:.1f} minutes.")
    supple.load_policy(RUN).export_onnx(RUN / "go1.onnx")
    session = onnxruntime.InferenceSession(RUN / "go1.onnx")
    print("Standing still:", drive(lambda state: np.zeros((len(state), 12))))
    print("Exported policy:", drive(lambda state: session.run(None, {"state": state})[0]))


if __name__ == "__main__":
    main()
