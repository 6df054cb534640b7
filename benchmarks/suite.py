"""One default on 29 tasks. `python -m benchmarks.suite [PATTERN ...] [--seeds 1 2] [--table]`

It is one `supple.compare`, from cold starts: each run has `--stop-at-return TARGET` and at most `--minutes`. A task is
reached if the policy that the run leaves scores the target on 20 fresh episodes. The runs and their report go to
`runs/suite/COMMIT`, and the same command goes on after a kill. `--table` prints and draws the stored results.

A walking quadruped is judged otherwise, in `benchmarks.walking`.

`--candidate NAME --settings '{"gamma": 0.995}'` compares those settings with the default by steps instead, so it may
share the machine: a fixed number of steps for each task, no stop, and none of the five held-out tasks.
"""

import fnmatch
import json
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro

import supple
from benchmarks.keeping import FOLDER, commit, store_seed, stored
from supple.report.reading import read_runs
from supple.store.names import EVALUATION_RETURN, SECONDS, TRAINING_SCORE

ROOT = Path(__file__).parents[1]
RESULTS, PLOT = FOLDER / "suite.json", ROOT / "docs" / "images" / "suite.png"
FRESH_EPISODES = 20


class Task(NamedTuple):
    name: str
    env: str
    target: float
    tuning_steps: int | None  # None: kept out of tuning
    by_success: bool = False  # whether the target is a success rate
    making: tuple[tuple[str, object], ...] = ()  # further settings that make the environment

    @property
    def settings(self):
        return {"env": self.env} | dict(self.making)


def gymnasium_task(env, target, tuning_steps):
    return Task(env.rpartition("-")[0], env, target, tuning_steps)


def pool_task(name, target, tuning_steps, version=1):
    return Task(name, f"envpool:{name}-v{version}", target, tuning_steps)


def meta_world_task(name, tuning_steps):
    """EnvPool hides Meta-World's goals unless it is asked, and the published results show them."""
    shown = ("env_kwargs", {"partially_observable": False})
    return Task(name, f"envpool:MetaWorld/{name}-v3", 0.9, tuning_steps, by_success=True, making=(shown,))


# DeepMind Control's targets are about 80% of the best return in the result files of SimbaV2, TD-MPC2, XQC and DR.Q.
TASKS = [
    gymnasium_task("Hopper-v5", 2500, 150_000),
    gymnasium_task("Walker2d-v5", 3500, 150_000),
    gymnasium_task("HalfCheetah-v5", 8000, 200_000),
    gymnasium_task("Ant-v5", 4000, 250_000),
    gymnasium_task("Humanoid-v5", 5000, 200_000),
    gymnasium_task("Swimmer-v5", 275, 150_000),
    gymnasium_task("MountainCarContinuous-v0", 90, 50_000),
    Task("OwnMountainCar", "benchmarks.tasks:OwnMountainCar", 90, 50_000),
    pool_task("LunarLanderContinuous", 250, 150_000, version=3),
    pool_task("BipedalWalker", 290, 200_000, version=3),
    pool_task("CartpoleSwingup", 710, 50_000),
    pool_task("CartpoleSwingupSparse", 680, 200_000),
    pool_task("PendulumSwingup", 660, 100_000),
    pool_task("ReacherHard", 780, 100_000),
    pool_task("FingerTurnHard", 780, 400_000),
    pool_task("CheetahRun", 740, 300_000),
    pool_task("HopperHop", 270, 400_000),
    pool_task("AcrobotSwingup", 450, 400_000),
    pool_task("FishSwim", 660, 200_000),
    pool_task("DogStand", 790, 150_000),
    pool_task("HumanoidStand", 760, 350_000),
    meta_world_task("DrawerOpen", 150_000),
    Task("Hammer", "benchmarks.tasks:Hammer", 0.9, 200_000, by_success=True, making=(("num_envs", 16),)),
    meta_world_task("Push", 300_000),
    pool_task("WalkerRun", 670, None),
    pool_task("QuadrupedRun", 760, None),
    pool_task("DogTrot", 600, None),
    pool_task("HumanoidWalk", 700, None),
    meta_world_task("PegInsertSide", None),
]


class StopAtSuccess(supple.Callback):
    """For the runs without a target return: it stops after four evaluations in a row without a failure."""

    def __init__(self):
        self.in_a_row = 0

    def on_log(self, run, event):  # `on_evaluation` would make every run take the evaluations that it could skip
        if (rate := event.get("eval/success_rate")) is not None:
            self.in_a_row = self.in_a_row + 1 if rate == 1 else 0
        if self.in_a_row >= 4 and run.config.stop_at_return is None:
            run.stop()


def timed_runs(tasks, seeds, minutes, run_dir):
    """For each run, its task, its seed, and what is stored of it."""
    envs = {task.name: task.settings | {"stop_at_return": None if task.by_success else task.target} for task in tasks}
    timing = {"minutes": minutes, "cold_start": True, "episodes": FRESH_EPISODES, "callbacks": [StopAtSuccess()]}
    results = supple.compare(envs, "sprint", seeds, 10**8, run_dir=run_dir, resume=True, **timing)
    for run in read_runs(results.folders):
        result, task = run.result, next(task for task in tasks if task.name == run.task)
        fresh = (result.success_rate if task.by_success else result.mean_return) or 0
        evaluated = "eval/success_rate" if task.by_success else EVALUATION_RETURN
        moments, scores = run.series(evaluated if evaluated in run.metrics else TRAINING_SCORE[0], SECONDS)
        moments = moments + result.seconds - run.last(SECONDS)  # start-up, counted before the first step
        figures = {"reached": fresh >= task.target, "fresh_return": round(fresh, 2), "seconds": result.seconds}
        yield task, result.seed, figures | {"steps": result.steps, "curve": as_curve(zip(moments, scores, strict=True))}


def as_curve(points):
    return " ".join(f"{moment:.1f}:{score:.4g}" for moment, score in points)


def curve_of(run):
    """Seconds and scores, as two rows."""
    return np.array([point.split(":")[-2:] for point in run["curve"].split()], float).reshape(-1, 2).T


def print_table(results):
    print("| Task | Target | Seconds | On fresh episodes |\n|---|---|---|---|")
    times = []
    for task in (task for task in TASKS if task.name in results):
        runs, form = results[task.name].values(), ".0%" if task.by_success else ",.0f"
        seconds = " / ".join(f"{run['seconds']:.0f}" + ("" if run["reached"] else ", missed") for run in runs)
        fresh = " / ".join(format(run["fresh_return"], form) for run in runs)
        name = task.name + ("" if task.tuning_steps else " (not tuned on)")
        print(f"| {name} | {task.target:{form}} | {seconds} | {fresh} |")
        times.append(statistics.median(run["seconds"] if run["reached"] else np.inf for run in runs))
    print(f"\nReached: {np.isfinite(times).sum()} of {len(times)}. The median task: {statistics.median(times):.0f} s.")


def plot(results):
    from matplotlib.figure import Figure

    tasks = [task for task in TASKS if task.name in results]
    rows = -(-len(tasks) // 5)
    figure = Figure(figsize=(11, 1.9 * rows), layout="constrained")
    for place, task in enumerate(tasks, 1):
        axes = figure.add_subplot(rows, 5, place)
        for run in results[task.name].values():
            axes.plot(*curve_of(run), ".-", color="#0072b2" if run["reached"] else "#d55e00", markersize=3)
        axes.axhline(task.target, color="black", linestyle=":", linewidth=1)
        axes.set_title(task.name + ("" if task.tuning_steps else " *"), fontsize="medium")
        axes.set_xlim(0, None)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("seconds (blue: reached; orange: missed; *: kept out of tuning)", fontsize="medium")
    figure.supylabel("return, or success rate", fontsize="medium")
    figure.savefig(PLOT, dpi=90)


def main(
    patterns: tuple[str, ...] = ("*",),
    /,
    seeds: tuple[int, ...] = (1,),
    minutes: float = 10,
    candidate: str | None = None,
    settings: str = "{}",
    jobs: int = 1,
    table: bool = False,
    out: Path = RESULTS,
):
    tasks = [task for task in TASKS if any(fnmatch.fnmatch(task.name, pattern) for pattern in patterns)]
    if candidate:
        envs = {task.name: task.settings | {"steps": task.tuning_steps} for task in tasks if task.tuning_steps}
        recipes, run_dir = {"default": {}, candidate: json.loads(settings)}, ROOT / "runs" / "candidates" / commit()
        return print(supple.compare(envs, recipes, seeds, jobs=jobs, run_dir=run_dir, resume=True))
    if not table:
        for task, seed, figures in timed_runs(tasks, seeds, minutes, ROOT / "runs" / "suite" / commit()):
            store_seed(out, task.name, seed, figures)
    print_table(stored(out))
    if out == RESULTS:
        plot(stored(out))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
