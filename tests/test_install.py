"""supple as a user gets it: installed outside the checkout. Its dependencies are this environment's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CHECK = """
import sys, gymnasium, supple
from stable_baselines3.common.evaluation import evaluate_policy
assert supple.__file__.startswith(sys.argv[1]), supple.__file__
print(evaluate_policy(supple.load_policy("run"), gymnasium.make("Pendulum-v1"), n_eval_episodes=1)[0])
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_and_stable_baselines3_evaluates_its_policy(tmp_path, source):
    def run(*words):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(words, cwd=tmp_path, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

    pip, package = (sys.executable, "-m", "pip"), f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        (package,) = tmp_path.glob("supple-*.whl")
    run(*pip, "install", "--no-deps", "--target", "site", package)
    run(
        tmp_path / "site/bin/supple",
        "train",
        "Pendulum-v1",
        "--steps",
        "4200",
        "--eval-episodes",
        "1",
        "--run-dir",
        "run",
    )
    run(tmp_path / "site/bin/supple", "report", "run", "--out", "report.html")  # its template is package data
    assert -2000 < float(run(sys.executable, "-c", CHECK, tmp_path / "site")) < 0
