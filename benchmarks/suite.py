"""One default on 20 tasks. `python -m benchmarks.suite [PATTERN ...] [--seeds 1 2] [--table]`

Each run is `supple train TASK --stop-at-return TARGET`, from an empty compile cache, for at most `--minutes`. A task is
reached if the policy that the run leaves scores the target on 20 fresh episodes, through plain `predict`.
Results are stored as they come, and the same command goes on after a kill. `--table` prints and draws the stored ones.

`--candidate NAME --settings '{gamma: 0.995}'` compares by steps instead, so it may share the machine: one thread, a
fixed number of steps for each task, no stop, and none of the five tasks that are kept out of tuning.
"""

import csv
import fnmatch
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import tyro

import supple
from benchmarks.learning import processor, store

ROOT = Path(__file__).parents[1]
RESULTS, PLOT = ROOT / "benchmarks" / "results" / "suite.json", ROOT / "docs" / "images" / "suite.png"
CANDIDATES = ROOT / "runs" / "candidates.json"
FRESH_EPISODES, FRESH_SEED = 20, 10**6


class Task(NamedTuple):
    env: str
    target: float
    tuning_steps: int | None  # None: kept out of tuning

    @property
    def name(self):
        return self.env.removeprefix("envpool:").rpartition("-")[0]


# DeepMind Control's targets are 80% of the best return at 1M steps in the result files of SimbaV2, TD-MPC2 and XQC.
TASKS = [
    Task("Hopper-v5", 2500, 150_000),
    Task("Walker2d-v5", 3500, 150_000),
    Task("HalfCheetah-v5", 8000, 200_000),
    Task("Ant-v5", 4000, 250_000),
    Task("Humanoid-v5", 5000, 200_000),
    Task("Swimmer-v5", 275, 150_000),
    Task("MountainCarContinuous-v0", 90, 50_000),
    Task("envpool:LunarLanderContinuous-v3", 250, 150_000),
    Task("envpool:BipedalWalker-v3", 290, 200_000),
    Task("envpool:CartpoleSwingupSparse-v1", 680, 200_000),
    Task("envpool:ReacherHard-v1", 780, 100_000),
    Task("envpool:FingerTurnHard-v1", 780, 400_000),
    Task("envpool:CheetahRun-v1", 740, 300_000),
    Task("envpool:HopperHop-v1", 270, 400_000),
    Task("envpool:AcrobotSwingup-v1", 450, 400_000),
    Task("envpool:CartpoleSwingup-v1", 710, None),
    Task("envpool:PendulumSwingup-v1", 660, None),
    Task("envpool:FishSwim-v1", 660, None),
    Task("envpool:WalkerRun-v1", 670, None),
    Task("envpool:QuadrupedRun-v1", 760, None),
]


def train(task, seed, flags, seconds=None, **variables):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "supple", "train", task.env, "--seed", seed, "--run-dir", folder, *flags]
        started, before = time.perf_counter(), os.times().children_user
        words = [*map(str, command), "--no-progress"]
        with subprocess.Popen(words, stdout=subprocess.DEVNULL, env=os.environ | variables) as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            was_stopped = process.poll() is None
            process.terminate()  # which saves
        if process.returncode and not was_stopped:
            raise subprocess.CalledProcessError(process.returncode, words)
        took, used = time.perf_counter() - started, os.times().children_user - before
        rows = list(csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines()))
        fresh = fresh_return(task, supple.load_policy(folder))
    outside = max(took - float(rows[-1]["time/time_elapsed"]), 0)  # start-up and exit, counted before the first step
    curve = [
        f"{row['time/total_timesteps']}:{outside + float(row['time/time_elapsed']):.1f}:{float(score):.0f}"
        for row in rows
        if (score := row.get("eval/mean_reward"))
    ]
    return {
        "reached": fresh >= task.target,
        "fresh_return": round(fresh, 1),
        "seconds": round(took, 1),
        "processor_seconds": round(used),
        "steps": int(rows[-1]["time/total_timesteps"]),
        "curve": " ".join(curve),
        "processor": processor(),
    }


def fresh_return(task, policy):
    """The first episode of each of 20 new environments."""
    if task.env.startswith("envpool:"):
        import envpool

        name = task.env.removeprefix("envpool:")
        envs = envpool.make(name, "gymnasium", num_envs=FRESH_EPISODES, seed=FRESH_SEED, num_threads=1)
        obs = envs.reset()[0]
    else:
        envs = gymnasium.make_vec(task.env, FRESH_EPISODES, "sync")
        obs = envs.reset(seed=FRESH_SEED)[0]
    returns, running, state = np.zeros(FRESH_EPISODES), np.ones(FRESH_EPISODES, bool), None
    while running.any():
        action, state = policy.predict(obs, state)
        obs, reward, terminated, truncated, _ = envs.step(action)
        returns += reward * running
        running &= ~(terminated | truncated)
    envs.close()
    return float(returns.mean())


def measure(task, seed, minutes):
    flags = ["--stop-at-return", task.target, "--steps", 10**8]
    with tempfile.TemporaryDirectory() as cache:
        return train(task, seed, flags, 60 * minutes, SUPPLE_CACHE_DIR=cache) | {"minutes": minutes}


def is_settled(run, minutes):
    """A run that was cut off is run again if there is now more time."""
    limit = run and 60 * run.get("minutes", np.inf)
    return bool(run) and (run["reached"] or run["seconds"] < limit or 60 * minutes <= limit)


def try_candidate(task, seed, settings):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "settings.yaml")).write_text(settings)
        flags = ["--config", file, "--steps", task.tuning_steps, "--eval-every", task.tuning_steps // 8]
        return train(task, seed, [*flags, "--threads", 1, "--checkpoint-every", 0]) | {"settings": settings}


def stored(path):
    return json.loads(path.read_text()) if path.exists() else {}


def curve_of(run):
    """Steps, seconds and return, as three rows."""
    return np.array([point.split(":") for point in run["curve"].split()], float).reshape(-1, 3).T


def print_table(results):
    print("| Task | Target | Seconds | Return on fresh episodes |\n|---|---|---|---|")
    times = []
    for task in (task for task in TASKS if task.name in results):
        runs = results[task.name].values()
        seconds = " / ".join(f"{run['seconds']:.0f}" + ("" if run["reached"] else ", missed") for run in runs)
        returns = " / ".join(f"{run['fresh_return']:,.0f}" for run in runs)
        print(
            f"| {task.name}{'' if task.tuning_steps else ' (not tuned on)'} | {task.target:,} | {seconds} | {returns} |"
        )
        times.append(statistics.median(run["seconds"] if run["reached"] else np.inf for run in runs))
    print(f"\nReached: {np.isfinite(times).sum()} of {len(times)}. The median task: {statistics.median(times):.0f} s.")


def print_candidates(results, tasks):
    """For each run, the mean of its evaluations and its last policy's return, in percent of the target."""
    names = list(dict.fromkeys(key.rpartition("/")[0] for key in results))
    print(f"| Task | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
    for task in tasks:
        cells = [
            ", ".join(
                f"{100 * curve_of(run)[2].mean() / task.target:.0f}→{100 * run['fresh_return'] / task.target:.0f}"
                for run in results.get(f"{name}/{task.name}", {}).values()
            )
            for name in names
        ]
        print(f"| {task.name} | {' | '.join(cells)} |")


def plot(results):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 7.5), layout="constrained")
    for task, axes in zip(TASKS, figure.subplots(4, 5).flat, strict=True):
        for run in results.get(task.name, {}).values():
            axes.plot(*curve_of(run)[1:], ".-", color="#0072b2" if run["reached"] else "#d55e00", markersize=3)
        axes.axhline(task.target, color="black", linestyle=":", linewidth=1)
        axes.set_title(task.name + ("" if task.tuning_steps else " *"), fontsize="medium")
        axes.set_xlim(0, None)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("seconds (blue: reached; orange: missed; *: kept out of tuning)", fontsize="medium")
    figure.supylabel("return", fontsize="medium")
    figure.savefig(PLOT, dpi=90)


def main(
    patterns: tuple[str, ...] = ("*",),
    /,
    seeds: tuple[int, ...] = (1, 2),
    minutes: float = 10,
    candidate: str | None = None,
    settings: str = "{}",
    table: bool = False,
    out: Path | None = None,
):
    out = out or (CANDIDATES if candidate else RESULTS)
    out.parent.mkdir(parents=True, exist_ok=True)
    tasks = [task for pattern in patterns for task in TASKS if fnmatch.fnmatch(task.name, pattern)]
    tasks = [task for task in tasks if task.tuning_steps or not candidate]
    for seed in () if table else seeds:
        for task in tasks:
            key = f"{candidate}/{task.name}" if candidate else task.name
            if not is_settled(stored(out).get(key, {}).get(str(seed)), minutes):
                result = try_candidate(task, seed, settings) if candidate else measure(task, seed, minutes)
                print(key, seed, result["fresh_return"], f"{result['seconds']} s", flush=True)
                store(out, key, seed, result)
    if candidate:
        print_candidates(stored(out), tasks)
    else:
        print_table(stored(out))
        plot(stored(out))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
