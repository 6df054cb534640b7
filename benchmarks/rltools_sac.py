"""RLtools' SAC at classic settings, for `quick`. It learns as many steps as each line of input says, then answers."""

import os
import sys
from pathlib import Path

import gymnasium
import rltools

if __name__ == "__main__":
    os.environ["MKL_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))  # its default is one
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # its C++ prints progress
    sizes = {f"{net}_{size}": 256 for net in ("ACTOR", "CRITIC") for size in ("HIDDEN_DIM", "BATCH_SIZE")}
    sac = rltools.SAC(
        lambda: gymnasium.make(sys.argv[1]),
        enable_evaluation=False,
        N_WARMUP_STEPS=int(sys.argv[2]),
        STEP_LIMIT=100_000,
        OPTIMIZER_ALPHA=3e-4,
        **sizes,
    )
    if "libmkl_core" not in Path("/proc/self/maps").read_text():
        sys.exit("RLtools has not loaded MKL, and would be slower than it can be.")
    state = sac.State(1)
    for line in sys.stdin:
        for _ in range(int(line)):
            state.step()
        print("done", file=answers, flush=True)
