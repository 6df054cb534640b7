import sys
import threading

import gymnasium
import numpy as np
import pytest
import torch

import supple
from supple.data import leaves
from supple.learn import graphs, native
from tests.support.agents import same_weights, tiny, trainer_of, weights
from tests.support.envs import Sampled

DISCRETE = gymnasium.spaces.Discrete(3)
IMAGES = gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)


def lets_another_thread_run(call):
    gate, ran = threading.Event(), []
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Python's lock now changes hands only where it is let go
    try:
        threading.Thread(target=lambda: gate.wait() and ran.append(True)).start()
        gate.set()
        return any(call() and ran for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)


def test_sprint_compiles_each_kind_of_update_once_agrees_with_eager_and_is_cached(tmp_path, monkeypatch):
    """The one real compile."""
    monkeypatch.setenv("SUPPLE_CACHE_DIR", str(tmp_path / "cache"))
    traces, trace = [], graphs.Graph.trace
    monkeypatch.setattr(graphs.Graph, "trace", lambda *arguments: traces.append(1) or trace(*arguments))
    # Adam multiplies the rounding of a gradient near zero by lr / eps, which is 150,000 at the default eps.
    shared = {"steps": 400, "critic.schedule": "linear", "critic.eps": 1e-6, "actor.eps": 1e-6, "threads": 1}

    def run(steps, **settings):
        return supple.Agent("Pendulum-v1", num_envs=4, learning_starts=100, **shared, **settings).learn(steps)

    compiled, eager = run(132, compile=True), run(132, compile=False)
    assert compiled.metrics["train/n_updates"] == [8]
    torch.testing.assert_close(weights(compiled), weights(eager), rtol=0, atol=1e-5)
    assert compiled.metrics["train/critic_loss"] == pytest.approx(eager.metrics["train/critic_loss"], abs=1e-5)

    compiled.save(tmp_path / "half")
    compiled.learn(200)
    monkeypatch.setattr("supple.machine.Machine.has_spare_core", lambda self: False)
    assert same_weights(compiled, supple.Agent.load(tmp_path / "half").learn(200))  # without the second thread
    run(132, compile=True, seed=2, gamma=0.9, actor={"lr": 1e-4})
    assert len(traces) == len(list((tmp_path / "cache").glob("*.pt2"))) == 2  # with and without the actor

    trainer = trainer_of(compiled)
    inputs = (trainer.replay.sample(1)[0], trainer.updater.draw_noise(128), trainer.updater.rates(0))
    runner, tensors = trainer.updater.graph(True, True).runner, [tensor.contiguous() for tensor in leaves(inputs)]
    assert lets_another_thread_run(lambda: runner(tensors)())


@pytest.mark.slow
def test_a_damaged_package_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SUPPLE_CACHE_DIR", str(tmp_path))
    layer, x = torch.nn.Linear(2, 3), torch.ones(4, 2)
    graphs.Graph(layer, lambda layer, x: [layer(x)], "linear")(x)
    (package,) = tmp_path.glob("*.pt2")
    package.write_bytes(package.read_bytes()[:-1000])
    torch.testing.assert_close(graphs.Graph(layer, lambda layer, x: [layer(x)], "linear")(x), [layer(x)])


@pytest.mark.slow
def test_an_operation_with_no_c_entry_runs_through_pytorchs_loader(tmp_path, monkeypatch):
    monkeypatch.setenv("SUPPLE_CACHE_DIR", str(tmp_path))
    monkeypatch.delattr(native, "_Library")
    double = torch.library.custom_op("tests::double", lambda x: 2 * x, mutates_args=(), schema="(Tensor x) -> Tensor")
    double.register_fake(torch.empty_like)
    (result,) = graphs.Graph(torch.nn.Identity(), lambda _, x: [double(x) + 1], "double")(torch.ones(3))
    assert result.tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    ("recipe", "env", "settings"),
    [
        *((recipe, {}, {}) for recipe in ("sac", "fast_sac", "td3", "ddpg", "tqc", "redq", "droq", "frugal")),
        ("sac", {"action_space": DISCRETE}, {}),
        ("sprint", {"action_space": DISCRETE}, {"critic": {"head": "categorical", "discount_heads": 2}}),
        ("sprint", {"observation_space": IMAGES}, {"history": 2, "images": {"channels": [4]}}),
    ],
)
def test_each_recipe_is_one_graph_that_does_what_the_eager_update_does(recipe, env, settings):
    traced, eager = (trainer_of(tiny(Sampled(**env), recipe, **settings).learn(20)) for _ in range(2))
    inputs = (traced.replay.sample(1)[0], traced.updater.draw_noise(16), traced.updater.rates(20))
    graph = traced.updater.graph(True, True)
    torch.compiler.reset()
    torch.compile(graph.trace(*inputs), fullgraph=True, backend="eager")(*graph.state, *leaves(inputs))
    before = {name: tensor.clone() for name, tensor in eager.learner.state_dict().items()}
    eager.updater(inputs[0], 20)
    torch.testing.assert_close(traced.learner.state_dict(), eager.learner.state_dict(), rtol=0, atol=1e-6)
    assert not same_weights(before, eager.learner.state_dict())


@pytest.mark.parametrize(
    ("settings", "compile_from"),
    [
        ({"steps": 20_000}, 0),
        ({"steps": 2000}, 5000),
        ({}, 5000),
        ({"compile": True}, 0),
        ({"compile": False, "steps": 20_000}, None),
        ({"steps": 20_000, "actor": {"optimizer": "SGD"}}, None),
    ],
)
def test_auto_compiles_at_once_where_it_pays_and_else_from_a_fixed_update(settings, compile_from):
    assert trainer_of(tiny(Sampled(), **{"compile": "auto"} | settings)).machine.compile_from == compile_from


def test_without_a_compiler_auto_runs_eagerly_and_true_warns(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert trainer_of(tiny(Sampled(), compile="auto", steps=10**6).learn(30)).machine.compile_from is None
    with pytest.warns(supple.SuppleWarning, match="no C\\+\\+ compiler"):
        tiny(Sampled(), compile=True)


def test_a_failed_compile_warns_and_loses_no_update(monkeypatch, tmp_path):
    def fail(*_):
        raise RuntimeError("out of disk")

    monkeypatch.setenv("SUPPLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(graphs, "_compile", fail)
    with pytest.warns(supple.SuppleWarning, match="runs eagerly.*out of disk"):
        agent = tiny(Sampled(), compile=True).learn(30)
    assert same_weights(agent, tiny(Sampled()).learn(30))
