import json

import supple
from supple.cli import main
from tests.support.foreign import BIAS, SCALE, FastSac, largest_difference

ROBOT = "tests.support.foreign:robot"


def test_an_imported_run_acts_evaluates_and_resumes(tmp_path, capsys):
    source, run = FastSac("holosoma", SCALE, BIAS, normalized=["policy", "critic"]), str(tmp_path / "run")
    path = source.save(tmp_path, num_updates=1)
    assert main(["import", str(path), "--run-dir", run, "--env", ROBOT, "--batch-size", "16", "--no-compile"]) == 0
    assert f"supple resume {run} --steps" in capsys.readouterr().out
    obs = source.observations()
    assert largest_difference(supple.load_policy(run).predict(obs)[0], source.act(obs)) < 1e-5

    assert main(["eval", run, "--episodes", "2", "--json", "--trust-code"]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 2
    assert main(["resume", run, "--steps", "15", "--trust-code", "--no-progress"]) == 0
    agent = supple.Agent.load(run, trust_code=True)
    assert (agent.step_count, agent.config.batch_size, agent.metrics["train/n_updates"][-1]) == (15, 16, 5)


def test_without_an_environment_and_into_a_used_folder(tmp_path, capsys):
    source, run = FastSac(), tmp_path / "run"
    arguments = ["import", str(source.save(tmp_path)), "--run-dir", str(run)]
    assert main(arguments) == 0
    obs = source.observations()
    assert largest_difference(supple.Agent.load(run).predict(obs)[0], source.act(obs)) < 1e-5

    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    assert main(arguments) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert before == {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


def test_a_refusal_is_one_message_and_leaves_no_folder(tmp_path, capsys):
    path = FastSac().save(tmp_path)
    assert main(["import", str(path), "--run-dir", str(tmp_path / "run"), "--env", "Pendulum-v1"]) == 2
    assert capsys.readouterr().err.startswith("supple: The UniLab actor gives 3 continuous actions")
    assert not (tmp_path / "run").exists()
