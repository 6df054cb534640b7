"""Whole-process seconds of `supple train ENV --stop-at-return X`. `python -m benchmarks.time_to_return [ENV ...]`

Run it on an idle machine. Each task and seed is one pair, stored as it finishes: `sprint`, stopped at 15 minutes, and
then SBX tuned for speed, stopped at eight times `sprint`'s time. `sprint` starts from an empty compile cache, and SBX
from a warm one. `--no-sbx` leaves SBX out.
Stable-Baselines3's time is an estimate: SAC's published steps, times its seconds a step as measured here.
`--table` prints the stored results, and draws the README's plot.
"""

import csv
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import tyro

from benchmarks.learning import processor, store
from benchmarks.peers import SBX, python_with

RESULTS = Path(__file__).parent / "results" / "time_to_return.json"
PLOT = Path(__file__).parents[1] / "docs" / "images" / "time_to_return.png"
LONGEST = 900  # seconds
SBX_PATIENCE = 8  # times `sprint`'s seconds
# The target, and SAC's median steps to it in the result files of SimbaV2 (Lee et al. 2025).
TASKS = {
    "Hopper-v4": (2500, 175_000),
    "Walker2d-v4": (3500, 250_000),
    "HalfCheetah-v4": (8000, 242_000),
    "Ant-v4": (4000, 267_000),
    "Humanoid-v4": (5000, 358_000),
}
SUPPLE = [sys.executable, "-m", "supple"]


def lines_of(command, seconds, **variables):
    """Each JSON line that a command prints, with the seconds since its start. It is ended after `seconds`."""
    started = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env=os.environ | variables
    ) as process:
        timer = threading.Timer(seconds, process.terminate)
        timer.start()
        lines = [(time.perf_counter() - started, json.loads(line)) for line in process.stdout if line.startswith("{")]
        process.wait()
        timer.cancel()
    if process.returncode and time.perf_counter() - started < seconds:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return lines


def run_sprint(env, target, seed):
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        flags = ["--stop-at-return", target, "--steps", 10**7, "--seed", seed, "--run-dir", run]
        lines_of([*SUPPLE, "train", env, *flags], LONGEST, SUPPLE_CACHE_DIR=cache)
        seconds = time.perf_counter() - started
        rows = list(csv.DictReader(Path(run, "metrics.csv").read_text().splitlines()))
        outside = seconds - float(rows[-1]["time/time_elapsed"])  # start-up and exit, counted before the first step
        curve = [
            (outside + float(row["time/time_elapsed"]), float(row["eval/mean_reward"]))
            for row in rows
            if row["eval/mean_reward"]
        ]
        ((_, fresh),) = lines_of([*SUPPLE, "eval", run, "--episodes", 20, "--json"], LONGEST)
    return summary(curve, target, seconds, int(rows[-1]["time/total_timesteps"]), fresh["mean_return"]) | {
        "seconds": round(seconds, 1)
    }


def run_sbx(env, target, seed, seconds):
    lines = lines_of([python_with("sbx", SBX), "-m", "benchmarks.sbx_tuned", env, target, seed], seconds)
    scored = [(moment, line) for moment, line in lines if "return" in line]
    curve = [(moment, line["return"]) for moment, line in scored]
    fresh = lines[-1][1].get("fresh_return") if lines else None
    return summary(curve, target, seconds, scored[-1][1]["steps"] if scored else 0, fresh)


def summary(curve, target, limit, steps, fresh):
    reached = bool(curve) and curve[-1][1] >= target
    return {
        "reached": reached,
        "seconds": round(curve[-1][0] if reached else limit, 1),
        "steps": steps,
        "fresh_return": fresh and round(fresh),
        "curve": " ".join(f"{moment:.1f}:{score:.0f}" for moment, score in curve),
    }


def stable_baselines3_seconds_a_step(env, steps=400):
    from stable_baselines3 import SAC

    model = SAC("MlpPolicy", env, seed=1, device="cpu").learn(200)
    started = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return (time.perf_counter() - started) / steps


def lead_over(peer, pairs):
    """Only times within a pair are compared, because a machine's speed drifts between pairs."""
    ratios = [pair[peer]["seconds"] / pair["sprint"]["seconds"] for pair in pairs if peer in pair]
    return statistics.median(ratios) if ratios else math.nan


def print_table(results):
    def cell(run):
        fresh = "" if run["fresh_return"] is None else f" ({run['fresh_return']:,})"
        return f"{'' if run['reached'] else 'over '}{run['seconds']:.0f}{fresh}"

    print("| Task | Target | `sprint` | SBX, tuned | Times sooner than SBX | than Stable-Baselines3, estimated |")
    print("|---|---|---|---|---|---|")
    leads = []
    for env, pairs in ((env, list(results[env].values())) for env in TASKS if env in results):
        cells = " | ".join(" / ".join(cell(pair[name]) for pair in pairs if name in pair) for name in ("sprint", "sbx"))
        sbx, sb3 = lead_over("sbx", pairs), lead_over("sb3", pairs)
        leads.append((sbx, sb3))
        print(f"| {env} | {TASKS[env][0]:,} | {cells} | {sbx:.1f} | {sb3:.0f} |")
    sbx, sb3 = map(statistics.geometric_mean, zip(*leads, strict=True))
    print(f"| geometric mean | | | | **{sbx:.1f}** | **{sb3:.0f}** |")


def plot(results):
    from matplotlib.figure import Figure

    envs = [env for env in TASKS if env in results]
    figure = Figure(figsize=(2.1 * len(envs), 2.7), layout="constrained")
    for env, axes in zip(envs, figure.subplots(1, len(envs), squeeze=False)[0], strict=True):
        for pair in results[env].values():
            for name, label, color in (("sprint", "supple", "#0072b2"), ("sbx", "SBX, tuned for speed", "#999")):
                curve = pair[name]["curve"].split() if name in pair else []
                seconds, returns = ([float(point.split(":")[axis]) for point in curve] for axis in (0, 1))
                axes.plot(seconds, returns, "o-", color=color, markersize=2, linewidth=1.2, label=label)
        axes.axhline(TASKS[env][0], color="black", linestyle=":", linewidth=1)
        axes.set(title=env, xlabel="seconds", xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("return", fontsize="medium")
    figure.legend(handles=axes.lines[:2], frameon=False, ncols=2, loc="outside lower center")
    figure.savefig(PLOT, dpi=100)


def main(
    envs: tuple[str, ...] = tuple(TASKS), /, seeds: tuple[int, ...] = (1, 2, 3), sbx: bool = True, table: bool = False
):
    for seed, env in () if table else itertools.product(seeds, envs):
        target, published_steps = TASKS[env]
        pair = {"sprint": run_sprint(env, target, seed)}
        if sbx:
            if seed == seeds[0]:
                run_sbx(env, -1e9, 0, LONGEST)  # fills its compile cache
            pair["sbx"] = run_sbx(env, target, seed, SBX_PATIENCE * pair["sprint"]["seconds"])
        pair["sb3"] = {"seconds": round(published_steps * stable_baselines3_seconds_a_step(env))}
        store(RESULTS, env, seed, pair | {"processor": processor()})
    results = json.loads(RESULTS.read_text())
    print_table(results)
    plot(results)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
