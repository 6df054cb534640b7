import ctypes.util
import json
import os
import pickle
import subprocess
import sys

import gymnasium
import imageio.v2 as imageio
import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import supple
from supple.cli import main
from supple.errors import EnvError, FileError, SettingError
from tests.support.agents import TINY, same_weights, tiny
from tests.support.robots import PENDULUM, SLED, pendulum, upright, written

MY_ROBOT = """
from pathlib import Path
import supple

def reward(sim, action):
    return -sim.qpos[:, 0] ** 2

robot = supple.Robot(Path(__file__).with_name("robot.xml"), reward, seconds=0.2, vary={"mass": (0.5, 2)})
"""


def test_one_environment_steps_as_mujoco_itself_does(tmp_path):
    env = pendulum(tmp_path).env()
    model = mujoco.MjModel.from_xml_string(PENDULUM)
    data, (obs, _) = mujoco.MjData(model), env.reset(seed=0)
    data.qpos, data.qvel = env.data.qpos, env.data.qvel
    assert 0 < np.abs(obs).max() <= 0.01
    for step in range(25):
        obs, reward, terminated, truncated, info = env.step([3 * np.sin(step)])
        data.ctrl = action = np.clip(3 * np.sin(step), -1, 1)
        mujoco.mj_step(model, data, 4)
        np.testing.assert_array_equal(env.data.qpos, data.qpos)
        np.testing.assert_allclose(obs, [data.qpos[0], data.qvel[0]], rtol=1e-6)
        assert info["reward"] == pytest.approx({"upright": np.cos(data.qpos[0]), "effort": -0.1 * action**2})
        assert (reward, terminated, truncated) == (pytest.approx(sum(info["reward"].values())), False, step == 24)
    assert env.action_space == gymnasium.spaces.Box(-1, 1, (1,))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_environment_passes_gymnasiums_checks(tmp_path):
    check_env(pendulum(tmp_path, vary=True).env(noise=0.1, delay=0.01, push=1), skip_render_check=True)


def test_what_is_written_to_model_and_data_takes_effect(tmp_path):
    env = pendulum(tmp_path).env()
    env.reset(seed=0)
    env.data.qpos[0], env.data.qvel[0], env.model.opt.gravity[2] = 1.5, 0, 0
    assert env.step([0])[0] == pytest.approx([1.5, 0], abs=1e-6)


def test_derived_fields_describe_the_state_after_the_step(tmp_path):
    def observe(sim):
        return [sim.body("pole").xipos[:, 0], 0.15 * np.sin(sim.joint("hinge").qpos)]

    env = pendulum(tmp_path, observe=observe).env()
    for obs in (env.reset(seed=0)[0], env.step([1])[0], env.step([1])[0]):
        assert obs[0] == pytest.approx(obs[1]) != 0


def test_a_robot_starts_at_its_first_keyframe(tmp_path):
    env = supple.Robot(written(tmp_path, SLED), lambda sim, action: 0).env()
    env.reset(seed=0)
    assert (env.data.qpos[7], env.data.qvel[0]) == pytest.approx((1, 2), abs=0.01)


def test_a_failure_ends_the_episode_with_its_own_last_observation(tmp_path):
    def start(sim, ids, random):
        sim.qpos[ids, 0] = 0.499 * (ids == 0)

    robot = pendulum(tmp_path, start=start, failed=lambda sim: np.abs(sim.qpos[:, 0]) > 0.5)
    batch = robot.open_batch(2, 1, is_training=True).batched
    batch.reset(0)
    obs, _, terminated, truncated, final, _ = batch.step(np.zeros((2, 1)))
    assert (terminated.tolist(), truncated.tolist()) == ([True, False], [False, False])
    assert final[0, 0] > 0.5
    assert obs[0].tolist() == [pytest.approx(0.499), 0]


def test_a_copy_that_blows_up_loses_only_its_episode(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log
    calm, blown = (pendulum(tmp_path).open_batch(3, 1, is_training=True).batched for _ in range(2))
    calm.reset(0), blown.reset(0)
    blown.sim.qvel[1] = 1e12
    for step in range(3):
        expected, (obs, reward, terminated, truncated, final, _) = (b.step(np.ones((3, 1))) for b in (calm, blown))
        np.testing.assert_array_equal(obs[[0, 2]], expected[0][[0, 2]])
        assert np.isfinite(obs).all()
        assert np.isfinite(reward).all()
        assert not terminated.any()
        assert truncated.tolist() == np.isnan(final[:, 0]).tolist() == [False, step == 0, False]
    assert capsys.readouterr().err.count("blew up") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": lambda sim, action: np.sum(sim.qpos**2)}, r"`reward` should give one value for each.*axis=1"),
        ({"reward": lambda sim, action: {"near": sim.qpos[0]}}, "The term 'near'"),
        ({"reward": lambda sim, action: sim.qpos + sim.qvel[:, 0]}, r"not the shape \(11, 11\)"),
        ({"reward": lambda sim, action: None}, "has to return"),
        ({"reward": lambda sim: 0}, r"function\(sim, action\)"),
        ({"reward": None}, r"function\(sim, action\)"),
        ({"reward": lambda sim, action: sim.body("pol").xpos}, r"(?s)test_robot.py, line \d+.*'pole'"),
        ({"observe": lambda sim: np.array([sim.qpos[:, 0], sim.qvel[:, 0]])}, "a row for each"),
        ({"failed": lambda sim: sim.qpos[0] > 1}, "`failed` should give one value"),
        ({"start": lambda sim, ids, random: np.copyto(sim.qpos[:, 0], random.random(len(ids)))}, "only the rows"),
        ({"vary": lambda sim: None}, r"function\(sim, ids, random\)"),
    ],
)
def test_a_mistake_in_a_function_is_named(tmp_path, options, message):
    with pytest.raises(EnvError, match=message):
        pendulum(tmp_path, **options)


def test_a_mistake_in_the_file_is_named(tmp_path):
    with pytest.raises(FileError, match="does not exist"):
        supple.Robot(tmp_path / "none.xml", upright)
    with pytest.raises(FileError, match=r"robot.xml.*hinje"):
        supple.Robot(written(tmp_path, PENDULUM.replace('joint="hinge"', 'joint="hinje"')), upright)
    with pytest.raises(FileError, match=r"end in \.xml"):
        supple.Robot(written(tmp_path, PENDULUM, "robot.mjcf"), upright)
    for encoding in ("utf-16", "cp1252"):
        (tmp_path / f"{encoding}.xml").write_text(PENDULUM.replace("pole", "pôle"), encoding=encoding)
        with pytest.raises(FileError, match="as UTF-8"):
            supple.Robot(tmp_path / f"{encoding}.xml", upright)
    with pytest.raises(EnvError, match="no actuator"):
        supple.Robot(written(tmp_path, PENDULUM[: PENDULUM.index("<actuator>")] + "</mujoco>"), upright)
    with pytest.raises(SettingError, match=r"Use 0\.01,"):
        pendulum(tmp_path, period=0.012)
    with pytest.raises(SettingError, match="Did you mean 'delay'"):
        pendulum(tmp_path).env(dealy=0.1)
    assert supple.Robot(written(tmp_path, PENDULUM.replace("0.005", "0.003")), upright).period == 0.021


def test_training_logs_the_terms_and_shows_the_draws_to_the_critic_alone(tmp_path):
    robot = pendulum(tmp_path, vary={"mass": (0.5, 2), "delay": (0, 0.03)})
    agent = tiny(robot, "sprint", log_every=64, eval_every=64).learn(128)
    assert agent.config.num_envs == 16
    assert {"info/reward.upright", "info/reward.effort", "eval/mean_reward"} <= agent.metrics.keys()
    assert [group.name for group in agent.policy.groups] == ["obs"]
    assert [(g.name, g.shape) for g in agent.learner.critic.encoder.groups] == [("obs", (2,)), ("critic", (4,))]
    assert agent.config.interface == {
        "period": 0.02,
        "actions": ["motor"],
        "observations": {"obs": ["hinge.position", "hinge.speed"]},
    }
    assert agent.evaluate(2).lengths == [25, 25]


def test_a_robots_cost_reaches_training_and_evaluation(tmp_path):
    robot = pendulum(tmp_path, cost=lambda sim, action: np.full(len(action), 0.5))
    agent = tiny(robot, "sprint", cost_limit=20, eval_every=0).learn(16 * 30)
    assert agent.metrics["rollout/ep_cost_mean"][-1] == agent.evaluate(2).mean_cost == 0.5 * 25


def test_a_policy_acts_whether_or_not_its_robot_varied(tmp_path):
    plain, varied = pendulum(tmp_path), pendulum(tmp_path, vary=True)
    for trained, other in ((plain, varied), (varied, plain)):
        policy = tiny(trained).policy
        assert supple.evaluate(policy, other.env(), 2).returns == supple.evaluate(policy, trained.env(), 2).returns


@pytest.mark.parametrize("wrappers", [(), (gymnasium.wrappers.ClipAction,)])
def test_a_run_resumes_in_the_middle_of_its_episodes(tmp_path, wrappers):
    def start(sim, ids, random):
        sim.kept("goal")[ids] = random.uniform(-1, 1, len(ids))

    robot = pendulum(tmp_path, lambda sim, _: -np.abs(sim.qpos[:, 0] - sim.kept("goal")), start=start, vary=True)
    settings = {"num_envs": 2, "wrappers": wrappers, "action_bounds": (-1, 1)}
    tiny(robot, run_dir=tmp_path / "run", **settings).learn(70).close()
    resumed = tiny(robot, run_dir=tmp_path / "run", resume=True, **settings).learn(60)
    assert same_weights(resumed, tiny(robot, **settings).learn(130))


def test_the_number_of_threads_changes_no_result(tmp_path):
    adapters = [pendulum(tmp_path, vary=True).open_batch(4, 1, is_training=True) for _ in range(2)]
    for adapter in adapters:
        adapter.batched.reset(0)
    for step in range(40):
        adapters[1].share_cores(1 + step // 7 % 2)
        alone, shared = (adapter.batched.step(np.ones((4, 1)))[0] for adapter in adapters)
        np.testing.assert_array_equal(alone["obs"], shared["obs"])
    assert adapters[1].batched.sim.nthread == 2


def test_a_robot_goes_to_another_process_and_takes_a_time_limit(tmp_path):
    robot = pickle.loads(pickle.dumps(pendulum(tmp_path)))
    assert supple.evaluate(lambda obs: [0.0], robot, 2, max_episode_steps=7).lengths == [7, 7]


def test_check_finds_nothing_grave_in_a_sound_robot(tmp_path):
    assert not [finding for finding in supple.check(pendulum(tmp_path), seconds=1) if finding.severity == "error"]


def test_the_command_line_takes_a_robot_from_its_file(tmp_path, capsys):
    written(tmp_path, PENDULUM)
    name, run = f"{written(tmp_path, MY_ROBOT, 'a_pendulum.py')}:robot", str(tmp_path / "run")
    assert not main(["train", name, "--steps", "64", "--no-compile", "--run-dir", run])
    assert not main(["resume", run, "--steps", "96", "--trust-code"])
    capsys.readouterr()
    assert not main(["eval", run, "--trust-code", "--json", "--episodes", "2", "--env-kwargs.seconds", "0.1"])
    assert json.loads(capsys.readouterr().out)["lengths"] == [5, 5]


def test_tune_searches_over_a_robot(tmp_path):
    quick = TINY | {"recipe": "sac", "steps": 30, "eval_episodes": 1, "updates_per_step": 0}
    del quick["eval_every"]
    space = {"env_kwargs.seconds": [0.1, 0.4]}
    robot = pendulum(tmp_path, lambda sim, action: 1.0, seconds=0.2)
    assert supple.tune(robot, 3, space=space, run_dir=tmp_path / "search", **quick).env_kwargs == {"seconds": 0.4}


@pytest.mark.slow
@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs libosmesa6")
def test_play_films_the_episodes_that_eval_scores(tmp_path, capsys):
    written(tmp_path, PENDULUM)
    name = f"{written(tmp_path, MY_ROBOT.replace('-sim.qpos[:, 0] ** 2', '1000 * sim.qpos[:, 0]'), 'filmed.py')}:robot"
    tiny(name).policy.save(tmp_path / "policy.safetensors")
    shared = [str(tmp_path), "--episodes", "2", "--trust-code"]
    assert not main(["eval", *shared, "--json"])
    returns = json.loads(capsys.readouterr().out)["returns"]
    command = [sys.executable, "-m", "supple", "play", *shared, "--max-steps", "10", "--video", tmp_path / "a.mp4"]
    said = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"MUJOCO_GL": "osmesa"})
    assert f"Episode 2: a return of {returns[1]:,.1f} in 10 steps." in said.stdout, said.stderr
    with imageio.get_reader(tmp_path / "a.mp4") as video:
        assert video.get_data(0).std() > 1
