"""What each further core gains. `python -m benchmarks.cores [CASE ...]`

Run it on an idle Linux machine. Each figure is one run of `sprint`, with no evaluation, in a process that may use only
so many cores. It is timed once the run has had a few seconds to share them out.
"""

import hashlib
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import tyro

import supple
from benchmarks.keeping import FOLDER, store
from benchmarks.phases import shares, timing_phases
from benchmarks.slow_envs import Computing
from supple.system.quota import cores

RESULTS = FOLDER / "cores.json"
PYTHON = "1 ms of Python"
CASES = ("Hopper-v5", "HalfCheetah-v5", "Ant-v5", "Humanoid-v5", PYTHON)
LEARNING_STARTS, COMPARED_AT = 1024, 2048  # steps


class Timer(supple.Callback):
    """Ends a call of `learn` at the first row of the log after `end`."""

    end = float("inf")

    def on_log(self, run, event):
        if time.perf_counter() >= self.end:
            run.stop()

    def steps_a_second(self, agent, seconds):
        started, before = time.perf_counter(), agent.step_count
        self.end = started + seconds
        agent.learn()
        return (agent.step_count - before) / (time.perf_counter() - started)


def measure(case, settling, seconds):
    env = {"env": Computing, "num_envs": 16, "parallel": min(cores(), 16)} if case == PYTHON else {"env": case}
    settings = {"steps": 10**8, "learning_starts": LEARNING_STARTS, "eval_every": 0, "progress": False}
    with supple.Agent(**env, **settings, seed=1, callbacks=[timer := Timer()]) as agent:
        weights = agent.learn(COMPARED_AT).learner.state_dict().values()
        digest = hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in weights)).hexdigest()[:8]
        timer.steps_a_second(agent, settling)
        with timing_phases() as phases:
            started = time.perf_counter()
            rate = timer.steps_a_second(agent, seconds)
            whole = time.perf_counter() - started
        return {
            "steps_a_second": round(rate),
            "weights": digest,
            "copies_in_each_process": agent._state.source.envs.spread.counts,
            "threads_of_the_update": agent._trainer.accelerator.threads,
            "phases": shares(phases, whole),
        }


def main(
    cases: tuple[str, ...] = CASES,
    /,
    counts: tuple[int, ...] = (1, 2, 4, 8, 16),
    settling: float = 5,
    seconds: float = 2,
    here: bool = False,
    out: Path = RESULTS,
):
    """`here` measures one case in this process, on all its cores."""
    if here:
        return print(json.dumps(measure(cases[0], settling, seconds)))
    allowed, times = sorted(os.sched_getaffinity(0)), ["--settling", str(settling), "--seconds", str(seconds)]
    for case in cases:
        for count in (count for count in counts if count <= cores()):
            command = [sys.executable, "-m", __spec__.name, case, "--here", *times]
            line = subprocess.check_output(command, preexec_fn=partial(os.sched_setaffinity, 0, allowed[:count]))
            store(out, case, count, figures := json.loads(line))
            print(case, count, *(value for name, value in figures.items() if name != "phases"), flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
