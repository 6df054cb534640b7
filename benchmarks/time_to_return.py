"""Whole-process seconds of `supple train ENV --stop-at-return X`. `python -m benchmarks.time_to_return`

Run it on an idle machine, with a warm compile cache. Each policy is scored again on 10 fresh episodes.
Stable-Baselines3's SAC, at its defaults, then gets as long as the slowest seed took; its clock starts after its
imports and stands still while it is evaluated. Results are stored as they come, and the README's plot is made of them.
"""

import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

RESULTS = Path(__file__).parent / "results" / "time_to_return.json"
PLOT = Path(__file__).parents[1] / "docs" / "images" / "time_to_return.png"
PEER = "Stable-Baselines3 SAC"


def supple_json(*words):
    command = [sys.executable, "-m", "supple", *map(str, words), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def run_supple(env, target, seed):
    with tempfile.TemporaryDirectory() as run:
        started = time.perf_counter()
        summary = supple_json("train", env, "--stop-at-return", target, "--seed", seed, "--run-dir", run)
        seconds = time.perf_counter() - started
        rows = [
            row for row in csv.DictReader(Path(run, "metrics.csv").read_text().splitlines()) if row["eval/mean_reward"]
        ]
        outside = seconds - summary["seconds"]  # start-up and exit, all counted before the first step
        return {
            "seconds": round(seconds, 1),
            "steps": summary["steps"],
            "stopped_at": round(summary["mean_return"]),
            "fresh_return": round(supple_json("eval", run)["mean_return"]),
            "curve": [
                [round(outside + float(row["time/time_elapsed"]), 1), round(float(row["eval/mean_reward"]))]
                for row in rows
            ],
        }


def run_peer(env, seconds):
    import gymnasium
    from stable_baselines3 import SAC
    from stable_baselines3.common.evaluation import evaluate_policy

    model, spent, curve = SAC("MlpPolicy", env, seed=1, device="cpu"), 0.0, []
    while spent < seconds:
        started = time.perf_counter()
        model.learn(1000, reset_num_timesteps=False)
        spent += time.perf_counter() - started
        curve.append([round(spent, 1), round(evaluate_policy(model, gymnasium.make(env), 5, warn=False)[0])])
    return {"seconds": round(spent, 1), "steps": model.num_timesteps, "curve": curve}


def plot(env, target, runs):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for index, (name, run) in enumerate(runs.items()):
        label = f"{PEER}, defaults" if name == PEER else None if index else "supple, one line a seed"
        axes.plot(
            *zip(*run["curve"], strict=True),
            "o-",
            color="#999" if name == PEER else "#0072b2",
            markersize=3,
            label=label,
        )
    axes.axhline(target, color="black", linestyle=":", linewidth=1)
    axes.set(xlabel="seconds on two cores", ylabel=f"return on {env}", xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(PLOT, dpi=110)


def main(env: str = "Hopper-v5", target: float = 2500, seeds: tuple[int, ...] = (1, 2, 3)):
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    runs = results[env] = {}

    def store(name, run):
        runs[name] = run
        print(name, run, flush=True)
        RESULTS.write_text(json.dumps(results) + "\n")

    for seed in seeds:
        store(f"seed {seed}", run_supple(env, target, seed))
    store(PEER, run_peer(env, max(run["seconds"] for run in runs.values())))
    if env == "Hopper-v5":
        plot(env, target, runs)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
