"""Steps a second of classic SAC on HalfCheetah-v5, in turns with Stable-Baselines3. `python -m benchmarks.quick`

Both have 256-256 networks, batch 256, one environment, one update a step, and the same number of threads.
With `--sbx`, SBX takes its turns too, in a process and a virtual environment of its own.
"""

import json
import platform
import statistics
import subprocess
import time
from pathlib import Path

import torch
import tyro
from stable_baselines3 import SAC

import supple
from benchmarks.peers import SBX, python_with

ENV, WARM_UP = "HalfCheetah-v5", 300
UPDATE_FLOP = 577e6


def steps_a_second(learn, steps):
    started = time.perf_counter()
    learn(steps)
    return steps / (time.perf_counter() - started)


def sbx_learner():
    command = [python_with("sbx", SBX), "-m", "benchmarks.sbx_default", ENV, str(WARM_UP)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def learn(count):
        print(count, file=process.stdin, flush=True)
        if not process.stdout.readline():
            raise subprocess.CalledProcessError(process.wait(), command)

    return learn


def matrix_rate():
    """Float32 FLOP a second on a large product, the most that this machine gives."""
    a = torch.randn(1024, 1024)
    return max(steps_a_second(lambda count: [a @ a for _ in range(count)], 5) for _ in range(5)) * 2 * 1024**3


def main(turns: int = 5, steps: int = 400, sbx: bool = False, store: bool = False):
    threads = torch.get_num_threads()
    ours = supple.Agent(
        ENV, "sac", learning_starts=WARM_UP, eval_every=0, compile=True, device="cpu", threads=threads, progress=False
    )
    theirs = SAC("MlpPolicy", ENV, learning_starts=WARM_UP, device="cpu")
    learners = {"supple": ours.learn, "stable_baselines3": lambda count: theirs.learn(count, reset_num_timesteps=False)}
    if sbx:
        learners["sbx"] = sbx_learner()
    for learn in learners.values():
        learn(WARM_UP + 50)
    rates = [{name: steps_a_second(learn, steps) for name, learn in learners.items()} for _ in range(turns)]
    result = {name: round(statistics.median(turn[name] for turn in rates), 1) for name in learners}
    for peer in list(learners)[1:]:
        ratios = [round(turn["supple"] / turn[peer], 2) for turn in rates]
        result[f"times_{peer}"] = {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}
    result |= {
        "whole_step_share_of_matrix_rate": round(result["supple"] * UPDATE_FLOP / matrix_rate(), 2),
        "machine": f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {threads} threads",
    }
    print(json.dumps(result, indent=1))
    if store:
        (Path(__file__).parent / "results" / "quick.json").write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
