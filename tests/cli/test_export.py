import json
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import onnx
import pytest

from supple.cli import main
from tests.support.agents import tiny

EXAMPLE = Path(__file__).parents[2] / "examples" / "onnx_hopper.py"
# An import of either would now raise.
WITHOUT_TORCH = (
    "import runpy, sys; sys.modules.update(torch=None, supple=None); sys.argv.pop(0); "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def test_the_example_drives_hopper_from_the_exported_file(tmp_path, capsys):
    with tiny("Hopper-v5", run_dir=tmp_path / "run", normalize_observations=True) as agent:
        agent.learn(60)
    file = tmp_path / "new folder" / "hopper.onnx"
    assert main(["export", str(tmp_path / "run"), "--out", str(file), "--metadata", "rate=125=Hz"]) == 0
    printed = capsys.readouterr()
    assert f"Wrote {file}" in printed.out
    assert not printed.err
    stored = {entry.key: entry.value for entry in onnx.load(file).metadata_props}
    assert (stored["rate"], json.loads(stored["supple"])["env"]) == ("125=Hz", "Hopper-v5")

    command = [sys.executable, "-c", WITHOUT_TORCH, EXAMPLE, file, "--episodes", "3"]
    output = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    env, total = gymnasium.make("Hopper-v5"), 0.0
    for seed in range(3):
        obs, ends = env.reset(seed=seed)[0], ()
        while not any(ends):
            obs, reward, *ends, _ = env.step(agent.predict(obs)[0])
            total += reward
    assert float(re.match(r"Mean return (\S+)", output)[1]) == pytest.approx(total / 3, abs=0.06)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "policy.safetensors"], "should end in .onnx"),
        (["--out", "a.onnx", "--metadata", "rate"], "KEY=VALUE"),
        (["--out", "a.onnx", "--best"], "There is no policy"),
    ],
)
def test_mistakes_get_one_message(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["export", ".", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_gives_its_install_command(tmp_path, monkeypatch, capsys):
    tiny("Pendulum-v1").policy.save(tmp_path / "policy.safetensors")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "a.onnx")]) == 2
    assert "[onnx]" in capsys.readouterr().err
