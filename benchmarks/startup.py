"""Seconds from the start of a process to its first update. `python -m benchmarks.startup`

The run is `sprint` on Hopper-v5, so its 4,000 random steps count too. Cold is with empty caches of supple and PyTorch.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESULTS = Path(__file__).parent / "results" / "startup.json"
FIRST_UPDATE = """
import supple
agent = supple.Agent("Hopper-v5", steps=10**6, progress=False)
agent.learn(agent.config.learning_starts + agent.config.num_envs)
print(agent.metrics["train/n_updates"], flush=True)
"""


def seconds_to_first_line(*arguments, **variables):
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, env=os.environ | variables) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - started
        process.communicate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return seconds


def main():
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: f"{folder}/{name}" for name in ("SUPPLE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")}
        Path(caches["TMPDIR"]).mkdir()  # where Inductor keeps its precompiled headers
        cold, *warm = (seconds_to_first_line("-c", FIRST_UPDATE, **caches) for _ in range(6))
    others = {"import torch": ("-c", "import torch; print()"), "supple --help": ("-m", "supple", "--help")}
    results = {"cold": cold, "warm": statistics.median(warm)}
    results |= {
        name: statistics.median(seconds_to_first_line(*call) for _ in range(3)) for name, call in others.items()
    }
    print(text := json.dumps({name: round(seconds, 2) for name, seconds in results.items()}, indent=1))
    RESULTS.write_text(text + "\n")


if __name__ == "__main__":
    main()
