"""The GPU path. `make gpu` runs these on CUDA. Elsewhere they run eagerly, on a pretend device."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import supple
from supple.cli import main
from tests.support import simulators as sim
from tests.support.agents import tiny, trainer_of, weights
from tests.support.envs import Sampled
from tests.support.graphs import compiled_as_on_a_gpu, without_capture

REAL = [pytest.mark.gpu, pytest.mark.real_gpu]
COMPILES = torch.cuda.is_available()
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
MIRROR = {"observations": {"obs": {"index": [1, 0]}}, "action": {"sign": [-1]}}
FAST_SAC = {"recipe": "fast_sac", "reward_scale": "auto", "symmetry": [MIRROR]}
RECIPES = {"fast_sac": FAST_SAC, "sprint": {"recipe": "sprint"}}
PROBE = np.array([[0, 1], [3, 2]], np.float32)


def assert_learned(agent, updates):
    metrics = {name: values[-1] for name, values in agent.metrics.items()}
    assert metrics["train/n_updates"] == updates
    assert metrics["train/skipped_updates"] < updates
    assert np.isfinite([metrics["train/critic_loss"], metrics["train/actor_loss"]]).all()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("device", "stage"),
    [
        pytest.param("cpu", compiled_as_on_a_gpu, marks=pytest.mark.slow),
        pytest.param("cuda", without_capture, marks=REAL),
        pytest.param("cuda", nullcontext, marks=REAL, id="captured"),
    ],
)
def test_compiled_and_captured_updates_equal_eager_ones(device, stage, recipe):
    # With a large ε, Adam does not magnify the rounding of gradients near zero. The rate changes at each step.
    network = {"eps": 1e-3, "lr": 3e-3, "schedule": "linear"}
    settings = {"device": device, "precision": "float32", "steps": 45, "actor": network, "critic": network}
    eager = tiny(sim.TensorEnv(device), **RECIPES[recipe], **settings)
    before = weights(eager)
    with stage():
        compiled = tiny(sim.TensorEnv(device), **RECIPES[recipe], **settings, compile=True).learn()
    assert trainer_of(compiled).updater.compiled.runners
    assert trainer_of(compiled).updater.is_compiled
    torch.testing.assert_close(weights(compiled), weights(eager.learn()), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(
        trainer_of(compiled).replay.buffer.action, trainer_of(eager).replay.buffer.action, atol=1e-3, rtol=0
    )
    for name in ("actor.head.weight", "critic.head.weight", "target_critic.head.weight"):
        assert (weights(eager)[name] - before[name]).abs().max() > 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("envs", "settings", "device"),
    [
        (16, {}, "cpu"),
        (1, {"recipe": "frugal"}, "cpu"),
        (128, {}, "cuda"),
        (16, {"recipe": "fast_sac"}, "cuda"),
        (16, {"critic.hidden": (1024, 1024)}, "cuda"),
        (16, {"precision": "bf16"}, "cuda"),
        (16, {"compile": False}, "cuda"),
        (16, {"device": "cuda"}, "cuda"),
    ],
)
def test_auto_leaves_small_networks_on_the_cpu(envs, settings, device):
    agent = supple.Agent(supple.Spaces(sim.PAIR, sim.UNIT, envs), **settings)
    assert agent.policy.device.type == device


@contextmanager
def syncs_raise():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Watch(supple.Callback):
    """From the start of `learn` to its end, where a row is logged."""

    is_on = False

    def on_start(self, run, event):
        torch.cuda.set_sync_debug_mode("error" if self.is_on else "default")

    def on_end(self, run, event):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=REAL)])
@pytest.mark.parametrize(
    "settings",
    [FAST_SAC, FAST_SAC | {"precision": "fp16"}, {"recipe": "sprint", "steps": 200, "critic": {"schedule": "linear"}}],
    ids=["bf16", "fp16", "sprint"],
)
def test_the_loop_never_waits_for_the_gpu(settings, compile):
    watch = Watch()
    agent = tiny(sim.TensorEnv("cuda"), device="cuda", compile=compile, callbacks=[watch], log_info=["t"], **settings)
    agent.learn(60)  # compiles and captures
    watch.is_on = True
    with syncs_raise():
        agent.learn(60)
    assert_learned(agent, 50)
    sim.assert_true_replay(agent)


@pytest.mark.gpu
def test_a_wait_would_be_caught():
    value = torch.ones((), device="cuda")
    with syncs_raise(), pytest.raises(RuntimeError, match="synchroniz"):
        value.item()


@pytest.mark.parametrize(
    ("simulator", "replay", "learner"),
    [
        ("cpu", "cpu", "cpu"),
        *(
            pytest.param(*places, marks=pytest.mark.gpu)
            for places in [
                ("arrays", "cuda", "cuda"),
                ("cpu", "cuda", "cuda"),
                ("arrays", "cpu", "cuda"),
                ("cuda", "cpu", "cuda"),
                ("cuda", "cuda", "cuda"),
                ("cuda", "cpu", "cpu"),
            ]
        ),
    ],
)
def test_simulator_replay_and_learner_may_each_be_anywhere(simulator, replay, learner):
    env = sim.ArrayEnv() if simulator == "arrays" else sim.TensorEnv(simulator)
    agent = tiny(env, device=learner, replay={"device": replay}, compile=COMPILES and learner == "cuda", **FAST_SAC)
    agent.learn(60)
    assert (trainer_of(agent).replay.buffer.action.device.type, agent.policy.device.type) == (replay, learner)
    assert_learned(agent, 20)
    sim.assert_true_replay(agent)
    assert agent.metrics["time/episodes"] == [sum(20 // length for length in sim.LENGTHS)]
    sim.assert_whole_episodes(agent.evaluate(6))


class OnDevice(gymnasium.Wrapper):
    """One environment, all of whose values are tensors."""

    def __init__(self, env, device="cuda"):
        super().__init__(env)
        self.device = device

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return torch.tensor(obs, device=self.device), info

    def step(self, action):
        *values, info = self.env.step(action)
        return *(torch.tensor(value, device=self.device) for value in values), info


@pytest.mark.gpu
@pytest.mark.parametrize("learner", ["cpu", "cuda"])
def test_single_environments_may_give_cuda_tensors(learner, tmp_path):
    settings = {"device": learner, "num_envs": 2, "resume_episodes": True}
    tiny(lambda: OnDevice(Sampled()), **settings).learn(30).save(tmp_path)
    resumed = supple.Agent.load(tmp_path, lambda: OnDevice(Sampled()), **settings).learn(10)
    plain = tiny(Sampled, **settings).learn(40)
    torch.testing.assert_close(weights(resumed), weights(plain))
    assert resumed.evaluate(2).returns == pytest.approx(plain.evaluate(2).returns)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_command_films_an_environment_on_the_gpu(tmp_path, capsys, monkeypatch, device):
    monkeypatch.setenv("DISPLAY", "unused")
    tiny("tests.cli.test_play:Lamp", wrappers=[OnDevice]).policy.save(tmp_path / "policy.safetensors")
    assert main(["play", str(tmp_path), "--trust-code", "--device", device, "--video", str(tmp_path / "a.mp4")]) == 0
    assert "in 7 steps" in capsys.readouterr().out


def on_cuda():
    return sim.TensorEnv("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--device", "cuda"]])
def test_the_command_scores_a_policy_in_a_simulator_on_the_gpu(tmp_path, capsys, flags):
    tiny(on_cuda, device="cuda").policy.save(tmp_path / "policy.safetensors")
    assert main(["eval", str(tmp_path), "--trust-code", "--episodes", "6", "--json", *flags]) == 0
    assert sorted(json.loads(capsys.readouterr().out)["lengths"]) == sorted(2 * sim.LENGTHS)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"history": 2}])
def test_a_policy_moves_between_devices_and_answers_where_it_is_asked(tmp_path, settings):
    tiny(sim.TensorEnv(), **settings).policy.save(tmp_path / "policy.safetensors")
    policy = supple.load_policy(tmp_path)
    expected, state = policy.predict(PROBE)
    for move, place in ((lambda: policy.to("cuda"), "cuda"), (policy.cpu, "cpu"), (policy.cuda, "cuda")):
        assert move().device.type == place
        np.testing.assert_allclose(policy.predict(PROBE)[0], expected, atol=1e-5)
        for device in ("cpu", "cuda"):
            action, state = policy.predict(torch.tensor(PROBE, device=device), state, deterministic=False)
            assert action.device.type == device


@devices
def test_isaac_labs_tensors_stay_on_their_device(device):
    sim.assert_true_replay(tiny(sim.IsaacLab(device=device), device=device, action_bounds=(-1, 1)).learn(48))


@devices
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_near_float32(device, precision):
    def values(precision):
        compile = COMPILES and device == "cuda"
        agent = tiny(sim.TensorEnv(device), device=device, precision=precision, compile=compile, **FAST_SAC)
        agent.learn(90)
        assert_learned(agent, 35)
        return agent.value(PROBE, np.zeros((2, 1))) * agent.metrics["train/reward_scale"][-1]

    half, full = values(precision), values("float32")
    assert not np.array_equal(half, full)
    np.testing.assert_allclose(half, full, atol=0.2)  # half an atom


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Sampled, {"recipe": "recurrent_sac", "batch_size": 32}),
        (Sampled, {"recipe": "td3", "history": 3}),
        (Sampled, {"recipe": "tqc", "n_step": 3, "replay": {"priority": 0.6}}),
        (Sampled, {"recipe": "redq", "actor": {"delay": 2}}),
        (Sampled, {"recipe": "droq", "actor": {"delay": 2}}),
        (Sampled, {"recipe": "ddpg", "exploration": {"noise": [{"kind": "ou"}, {"kind": "parameter"}]}}),
        (lambda: Sampled(action_space=spaces.Discrete(3)), {}),
        (lambda: Sampled(spaces.Box(0, 255, (16, 16, 3), np.uint8)), {}),
        (lambda: Sampled(spaces.Sequence(spaces.Box(-1, 1, (2,), np.float32))), {}),
    ],
)
def test_other_recipes_and_spaces_train(env, settings):
    assert_learned(tiny(env, device="cuda", compile=COMPILES and "auto", steps=10**6, **settings).learn(60), 20)


@devices
def test_your_own_loop_takes_tensors_from_any_device(device):
    agent = tiny(supple.Spaces(sim.PAIR, sim.UNIT, 3), device=device, learning_starts=0)
    for place in ("cpu", device):
        obs = torch.ones(3, 2, device=place)
        action = agent.act(obs)
        assert action.device == agent.predict(obs)[0].device == agent.value(obs, action).device == obs.device
        agent.observe(obs, action, obs[:, 0], obs, False, True)
    assert agent.update()["train/n_updates"] == 3


@devices
def test_a_saved_run_goes_on_where_it_was(device, tmp_path):
    settings = {"device": device, "compile": COMPILES and device == "cuda"}
    tiny("Pendulum-v1", **settings).learn(40).save(tmp_path)
    resumed, whole = supple.Agent.load(tmp_path).learn(20), tiny("Pendulum-v1", **settings).learn(60)
    torch.testing.assert_close(weights(resumed), weights(whole))


ON_A_MACHINE_WITH_NO_GPU = """
import sys, numpy, supple
from tests.support import simulators as sim
folder = sys.argv[1]
probe, actions = numpy.load(f"{folder}/probe.npy"), numpy.load(f"{folder}/actions.npy")
agent = supple.Agent.load(f"{folder}/run", sim.TensorEnv(), compile=False)
for actor in (agent, supple.load_policy(f"{folder}/run")):
    numpy.testing.assert_allclose(actor.predict(probe)[0], actions, atol=1e-5)
sim.assert_true_replay(agent)
print(agent.learn(30).metrics["train/n_updates"][-1])
"""


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_run_loads_and_goes_on_with_no_gpu(device, tmp_path):
    with tiny(sim.TensorEnv(device), device=device, run_dir=tmp_path / "run", **FAST_SAC) as agent:
        np.save(tmp_path / "probe.npy", PROBE)
        np.save(tmp_path / "actions.npy", agent.learn(60).predict(PROBE)[0])
    command = [sys.executable, "-c", ON_A_MACHINE_WITH_NO_GPU, str(tmp_path)]
    result = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == 35
    assert ("which this machine lacks" in result.stderr) == (device == "cuda")
