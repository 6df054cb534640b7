"""The return of `sprint`'s last policy after a fixed time. `python -m benchmarks.fixed_time [ENV ...]`

Run it on an idle machine. `supple train ENV` is ended after `seconds` of the whole process, with a warm compile cache,
and its last policy is scored on 10 fresh episodes. A steady recipe's last policy is about as good as its best.
"""

import json
import tempfile
from pathlib import Path

import tyro

from benchmarks.learning import MUJOCO, processor, store
from benchmarks.time_to_return import LONGEST, SUPPLE, lines_of, run_sprint

RESULTS = Path(__file__).parent / "results" / "fixed_time.json"
TASKS = tuple(f"{name}-v5" for name in (*MUJOCO, "InvertedDoublePendulum", "Pusher", "Reacher", "Swimmer"))


def run(env, seed, seconds):
    with tempfile.TemporaryDirectory() as folder:
        lines_of([*SUPPLE, "train", env, "--steps", 10**8, "--seed", seed, "--run-dir", folder], seconds)
        last, best = (lines_of([*SUPPLE, "eval", folder, "--json", *flag], LONGEST)[0][1] for flag in ([], ["--best"]))
    return {"steps": last["step"], "last": round(last["mean_return"], 1), "best": round(best["mean_return"], 1)}


def print_table(results):
    print("| Task | Thousands of steps | Last policy | Best policy |\n|---|---|---|---|")
    for name, runs in results.items():
        rows = [(round(run["steps"] / 1000), run["last"], run["best"]) for run in runs.values()]
        columns = ([f"{x:,.0f}" if abs(x) >= 50 else f"{x:g}" for x in column] for column in zip(*rows, strict=True))
        print(f"| {name} | {' | '.join(map(' / '.join, columns))} |")


def main(envs: tuple[str, ...] = TASKS, /, seeds: tuple[int, ...] = (1, 2, 3), seconds: int = 120, table: bool = False):
    for env in () if table else envs:
        run_sprint(env, -1e9, 0)
        for seed in seeds:
            result = run(env, seed, seconds)
            print(env, seed, result, flush=True)
            store(RESULTS, f"{env} after {seconds} s", seed, result | {"processor": processor()})
    print_table(json.loads(RESULTS.read_text()))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
