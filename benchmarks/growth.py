"""Time a step and peak memory, with ten times the replay and ten times the environments. `python -m benchmarks.growth`

Each case is `sprint` on Humanoid-v5 in a process of its own. Its replay is first filled with noise.
"""

import json
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import supple
from benchmarks.saves import fill

RESULTS = Path(__file__).parent / "results" / "growth.json"
STEPS = 8000


def measure(capacity, num_envs):
    settings = {"learning_starts": 0, "eval_every": 0, "compile": True, "progress": False, "device": "cpu"}
    with supple.Agent("Humanoid-v5", num_envs=num_envs, replay={"capacity": capacity}, **settings) as agent:
        buffer = agent._trainer.replay.buffer
        fill(buffer)
        agent.learn(STEPS // 10)
        started = time.perf_counter()
        agent.learn(STEPS)
        return {
            "capacity": capacity,
            "environments": num_envs,
            "ms a step": round(1000 * (time.perf_counter() - started) / STEPS, 2),
            "replay MB": round(buffer.slots * buffer.bytes_per_step / 1e6),
            "peak MB": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6),
        }


def main():
    cases = list(product((100_000, 1_000_000), (16, 160)))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        _compiling, *results = processes.map(measure, *zip(cases[0], *cases, strict=True))
    print(text := json.dumps(results, indent=1))
    RESULTS.write_text(text + "\n")


if __name__ == "__main__":
    main()
