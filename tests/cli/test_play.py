import ctypes.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import gymnasium
import imageio.v2 as imageio
import numpy as np
import pytest

from supple.cli import main
from tests.support.agents import tiny
from tests.support.envs import Constant, Sampled

SCREEN = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")


class Lamp(Sampled):
    """Its picture has odd sides, and grows brighter by 30 with each step."""

    metadata: ClassVar = {"render_modes": ["human", "rgb_array"], "render_fps": 60}
    drawn: ClassVar = []

    def __init__(self, render_mode=None, breaks_at=None):
        super().__init__()
        self.render_mode, self.breaks_at = render_mode, breaks_at

    def step(self, action):
        Lamp.drawn.append(self.render_mode)
        return super().step(action)

    def render(self):
        if self.t == self.breaks_at:
            raise RuntimeError("no context")
        return np.full((21, 33, 3), 30 * self.t, np.uint8)


@pytest.fixture(autouse=True)
def no_screen(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name not in SCREEN})
    monkeypatch.chdir(tmp_path)


def save(env, **settings):
    tiny(env, **settings).policy.save("policy.safetensors")


def read_video(path):
    with imageio.get_reader(path) as reader:
        return np.array(list(reader.iter_data())), reader.get_meta_data()["fps"]


def test_a_video_shows_the_episodes_of_eval_in_the_tasks_own_time(capsys, tmp_path):
    save(Lamp)
    shared = [".", "--episodes", "2", "--seed", "4", "--trust-code"]
    assert main(["eval", *shared, "--json"]) == 0
    returns = json.loads(capsys.readouterr().out)["returns"]
    assert main(["play", *shared, "--video", "out/a b.mp4"]) == 0
    assert f"Episode 2: a return of {returns[1]:.1f} in 7 steps." in capsys.readouterr().out
    frames, rate = read_video("out/a b.mp4")
    assert (rate, frames.shape) == (30, (7, 22, 34, 3))
    np.testing.assert_allclose(frames.mean((1, 2, 3)), 30 * np.array([1, 3, 5, 7, 2, 4, 6]), atol=5)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a b.mp4"]


def test_a_window_is_the_environments_own(capsys):
    save(Lamp)
    os.environ["DISPLAY"] = "only looked at"
    Lamp.drawn.clear()
    assert main(["play", ".", "--trust-code", "--max-steps", "3"]) == 0
    assert Lamp.drawn == ["human"] * 3


def test_a_failure_says_what_to_install_and_keeps_the_old_video(capsys, tmp_path):
    save(Lamp, env_kwargs={"breaks_at": 5})
    (tmp_path / "a.mp4").write_bytes(b"old")
    assert main(["play", ".", "--trust-code", "--video", "a.mp4"]) == 2
    assert "libosmesa6" in capsys.readouterr().err
    assert (tmp_path / "a.mp4").read_bytes() == b"old"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        pytest.param(Lamp, [], "--video", marks=pytest.mark.skipif(sys.platform != "linux", reason="has a screen")),
        (Lamp, ["--video", "a.gif"], "should end in .mp4"),
        (Lamp, ["--video", "a.mp4"], "--trust-code"),
        (Lamp(), ["--video", "a.mp4"], "--env"),
        (Constant, ["--video", "a.mp4", "--trust-code"], "render_mode"),
    ],
)
def test_mistakes_get_one_message(env, arguments, message, capsys):
    save(env)
    assert main(["play", ".", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_policy_from_envpool_is_filmed_in_gymnasiums_task():
    save("envpool:Pendulum-v1")
    assert main(["play", ".", "--video", "a.mp4", "--max-steps", "3"]) == 0
    assert read_video("a.mp4")[0].shape == (3, 500, 500, 3)


class FarAhead(gymnasium.Wrapper):
    def reset(self, **keywords):
        result = self.env.reset(**keywords)
        self.unwrapped.data.qpos[0] = 10
        return result


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs libosmesa6")
def test_mujoco_is_filmed_with_no_screen_and_the_camera_follows_the_robot():
    save("Hopper-v5", wrappers=FarAhead)
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    command = [sys.executable, "-m", "supple", "play", ".", "--video", "a.mp4", "--max-steps", "5", "--trust-code"]
    result = subprocess.run(command, env=os.environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    frames, rate = read_video("a.mp4")
    assert (rate, frames.shape) == (31.25, (2, 480, 480, 3))
    red, _, blue = np.moveaxis(frames[0].astype(int), -1, 0)
    assert 0.003 < np.mean(red > blue + 40) < 0.1  # the robot is brown, and nothing else is
