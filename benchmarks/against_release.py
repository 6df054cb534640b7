"""Speed and the use of the cores, in turns with commit 8617f73. `python -m benchmarks.against_release [PART ...]`

Run it on an idle machine, where it takes about five minutes of two cores. Both sides train from the `config.yaml` that
the release's `sprint` writes, with its evaluations and with fixed values for its four `auto` settings. So a retuned
recipe changes nothing here. `--share 0.1` takes a tenth of the steps, to see that it runs, and stores nothing.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil
import tyro

import supple
from benchmarks.keeping import FOLDER, store
from benchmarks.peers import ROOT, released_source
from benchmarks.phases import EVALUATING, shares, timing_phases
from benchmarks.slow_envs import Computing, Sleeping
from supple.system.quota import cores

RESULTS = FOLDER / "against_release.json"
MUJOCO = ("Hopper-v4", "HalfCheetah-v4", "Walker2d-v4", "Ant-v4", "Humanoid-v4")
FIXED = {"n_step": 2, "final_gamma": None, "critic": {"target_rule": "min"}, "actor": {"reduction": "min"}}
CONFIGS = {env: {"env": env} for env in MUJOCO} | {"one copy": {"env": "Pendulum-v1", "num_envs": 1}}
INTERVAL = 16_000  # steps between the release's evaluations
SLICES = 10  # of a turn, in which the sides alternate: a shared machine's speed changes twofold within seconds
WRITE_CONFIGS = """
import json, sys, supple
for name, settings in json.loads(sys.argv[2]).items():
    supple.Agent(steps=10**6, run_dir=f"{sys.argv[1]}/{name}", **settings).close()
"""


class Bench:
    def __init__(self, folder, turns, share):
        self.folder, self.turns, self.share = Path(folder), turns, share
        self.sides = {"released": {"PYTHONPATH": str(released_source())}, "now": {}}
        settings = json.dumps({name: own | FIXED for name, own in CONFIGS.items()})
        command = [sys.executable, "-W", "ignore", "-c", WRITE_CONFIGS, folder, settings]
        subprocess.run(command, env=os.environ | self.sides["released"], check=True)

    def steps(self, count):
        return max(int(count * self.share), 1)

    @contextmanager
    def learner(self, name, variables):
        """A process, as a function that takes steps and gives their seconds. Without steps, it awaits the start."""
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.in_turns", self.folder / name / "config.yaml"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | variables, cwd=ROOT, **pipes) as process:

            def learn(steps=None):
                if steps is not None:
                    print(steps, file=process.stdin, flush=True)
                if not (line := process.stdout.readline()):
                    raise subprocess.CalledProcessError(process.wait(), command)
                return json.loads(line)

            yield learn

    def against_release(self, name, settling, steps):
        with ExitStack() as stack:
            sides = {side: stack.enter_context(self.learner(name, own)) for side, own in self.sides.items()}
            for learn in sides.values():
                learn()
            sides["released"](self.steps(200))  # which finishes compiling
            sides["now"](self.steps(settling))
            slices = range(self.turns * SLICES)
            turns = [{side: learn(self.steps(steps // SLICES)) for side, learn in sides.items()} for _ in slices]
        whole, evaluating = (
            {side: sum(turn[side][part] for turn in turns) for side in sides} for part in ("whole", "evaluating")
        )
        training = {side: whole[side] - evaluating[side] for side in sides}
        return {
            "steps_a_second": {side: round(self.turns * self.steps(steps) / whole[side]) for side in sides},
            "times": round(whole["released"] / whole["now"], 2),
            "times_between_evaluations": round(training["released"] / training["now"], 2),
            "share_of_evaluation": {side: round(evaluating[side] / whole[side], 3) for side in sides},
        }

    def mujoco(self):
        """Each turn holds one evaluation."""
        rows = {env: self.against_release(env, 6000, INTERVAL) for env in MUJOCO}
        means = {
            f"geometric_mean_{kind}": round(statistics.geometric_mean(row[kind] for row in rows.values()), 2)
            for kind in ("times", "times_between_evaluations")
        }
        return rows | means

    def one_copy(self):
        return self.against_release("one copy", 200, 6000)

    def cores(self):
        """With `eval_every` unset, over the 160,000 steps in which it takes one evaluation in the long run."""
        return {env: self.use_of_cores(env) for env in ("HalfCheetah-v4", "Ant-v4")}

    def use_of_cores(self, env):
        config = self.folder / env / "config.yaml"
        with supple.Agent(None, config, eval_every=None, progress=False, callbacks=[Stopping(self.steps)]) as agent:
            agent.learn(self.steps(8000))
            trainer, envs = agent._trainer, agent._state.source.envs
            before = time.perf_counter(), envs.processor_seconds, trainer.updater.count
            with timing_phases() as seconds:
                agent.learn()
            after = time.perf_counter(), envs.processor_seconds, trainer.updater.count
            whole, simulating, updates = (late - early for late, early in zip(after, before, strict=True))
            helpers = [psutil.Process(helper.process.pid) for helper in envs.spread.helpers if helper.process]
            useful = simulating + updates * seconds_of_an_update(trainer)
            return {
                "steps_a_second": round((agent.step_count - self.steps(8000)) / whole),
                "share_of_evaluation": round(seconds[EVALUATING] / whole, 3),
                "share_of_simulator_and_update": round(useful / cores() / (whole - seconds[EVALUATING]), 2),
                "phases": shares(seconds, whole),
                "copies_in_each_process": envs.spread.counts,
                "megabytes_of_each_helper": [helper.memory_full_info().uss // 2**20 for helper in helpers],
            }

    def parallel(self):
        return {
            "1 ms of Python, 16 copies, parallel=2": self.gain_of_processes(Computing, 16, 2, 60),
            "5 ms asleep, 32 copies, parallel=16": self.gain_of_processes(Sleeping, 32, 16, 15),
        }

    def gain_of_processes(self, env, copies, processes, vector_steps):
        settings = {"num_envs": copies, "steps": 10**6, "learning_starts": 128, "eval_every": 0, "progress": False}
        settings |= FIXED
        with (
            supple.Agent(env, parallel=1, **settings) as one,
            supple.Agent(env, parallel=processes, **settings) as many,
        ):
            one.learn(256)
            many.learn(256 + self.steps(150) * copies)
            ratios = [
                seconds_of(one.learn, copies * self.steps(vector_steps))
                / seconds_of(many.learn, copies * self.steps(vector_steps))
                for _ in range(self.turns + 1)
            ]
        return {"times": round(statistics.median(ratios), 2)}

    def start(self):
        """From the start of a process to its first update on Hopper, the 4,000 random steps included."""

        def seconds(side, cache):
            began = time.perf_counter()
            with self.learner("Hopper-v4", self.sides[side] | {"SUPPLE_CACHE_DIR": str(self.folder / cache)}) as learn:
                learn()
                return time.perf_counter() - began

        turns = [
            {(kind, side): seconds(side, f"{side} {turn}") for kind in ("empty cache", "warm") for side in self.sides}
            for turn in range(self.turns)
        ]
        return {f"{kind}, {side}": round(min(turn[kind, side] for turn in turns), 2) for kind, side in turns[0]}

    def sac(self):
        """As `benchmarks.quick` has it, which also takes turns with other libraries."""
        from stable_baselines3 import SAC

        theirs = SAC("MlpPolicy", "HalfCheetah-v5", learning_starts=300, device="cpu")
        with supple.Agent("HalfCheetah-v5", "sac", learning_starts=300, eval_every=0, progress=False) as ours:
            learners = partial(theirs.learn, reset_num_timesteps=False), ours.learn
            for learn in learners:
                learn(320)
            turns = [[seconds_of(learn, self.steps(200)) for learn in learners] for _ in range(self.turns + 1)]
        return {"times_stable_baselines3": round(statistics.median(slow / fast for slow, fast in turns), 2)}


class Stopping(supple.Callback):
    def __init__(self, steps):
        self.last = steps(160_000)

    def on_log(self, run, event):
        if run.step_count >= self.last:
            run.stop()


def seconds_of(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def seconds_of_an_update(trainer, count=200):
    """On one thread, so that no thread's waiting for another counts as work."""
    trainer.accelerator.set_threads(1)
    batch, started = trainer.replay.sample(1)[0], time.thread_time()
    for _ in range(count):
        trainer.updater(batch, trainer.clock.now)
    return (time.thread_time() - started) / count


PARTS = ("mujoco", "cores", "parallel", "one_copy", "start", "sac")


def main(parts: tuple[str, ...] = PARTS, /, turns: int = 2, share: float = 1.0):
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(folder, turns, share)
        for part in parts:
            print(part, json.dumps(result := getattr(bench, part)(), indent=1), flush=True)
            if share == 1:
                store(RESULTS, part, result)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
