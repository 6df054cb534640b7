"""Signals stop a run at a boundary, after a save."""

import signal
import subprocess
import threading

import pytest

import supple
from tests.support.agents import same_weights, tiny
from tests.support.durability import At, finish, logged, python
from tests.support.envs import Sampled

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
SETTINGS = {"steps": 50, "log_every": 10}


@pytest.fixture(autouse=True)
def handlers_are_restored():
    def own(*_):
        pytest.fail("The handler from before `learn` was called.")

    before = [signal.signal(number, own) for number in SIGNALS]
    yield
    assert [signal.signal(number, handler) for number, handler in zip(SIGNALS, before, strict=True)] == [own] * 3


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_saves_at_the_next_boundary_and_the_run_resumes_exactly(tmp_path, number):
    callbacks = [At(34, lambda: signal.raise_signal(number))]
    with (
        tiny("Pendulum-v1", run_dir=tmp_path / "stopped", callbacks=callbacks, **SETTINGS) as agent,
        pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as stop,
    ):
        agent.learn()
    assert number == signal.SIGINT or stop.value.code == 128 + number
    resumed = supple.Agent.load(tmp_path / "stopped", run_dir=tmp_path / "stopped")
    assert resumed.step_count == 34
    assert same_weights(resumed.learn(), tiny("Pendulum-v1", run_dir=tmp_path / "alone", **SETTINGS).learn())
    assert logged(tmp_path / "stopped") == logged(tmp_path / "alone")


def test_ctrl_c_raises_and_leaves_the_agent_usable():
    agent = tiny(Sampled, callbacks=[At(34, lambda: signal.raise_signal(signal.SIGINT))], **SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        agent.learn()
    assert same_weights(agent.learn(), tiny(Sampled, **SETTINGS).learn())


def test_a_second_ctrl_c_does_not_wait_for_the_save(tmp_path):
    twice = [At(34, lambda: signal.raise_signal(signal.SIGINT))] * 2
    with pytest.raises(KeyboardInterrupt):
        tiny("Pendulum-v1", run_dir=tmp_path, callbacks=twice, checkpoint_every=10).learn(50)
    assert supple.Agent.load(tmp_path).step_count == 30


def test_a_second_sigterm_exits_at_once():
    program = """
import signal
from supple.train.stop import StopSignals
with StopSignals(can_save=True):
    for word in ("first", "second"):
        signal.raise_signal(signal.SIGTERM)
        print(word, flush=True)
"""
    assert finish(python("-c", program), 143) == "first\n"


def test_learning_works_outside_the_main_thread(tmp_path):
    thread = threading.Thread(target=tiny("Pendulum-v1", run_dir=tmp_path).learn, args=(5,))
    thread.start()
    thread.join()
    assert supple.Agent.load(tmp_path).step_count == 5


ANNOUNCING = """
import gymnasium

class Announcing(gymnasium.Wrapper):
    def reset(self, **options):
        print("stepping", flush=True)
        return super().reset(**options)
"""


def test_the_command_exits_with_128_plus_the_signal_and_leaves_a_checkpoint(tmp_path):
    (tmp_path / "own.py").write_text(ANNOUNCING)
    line = "-m supple train Pendulum-v1 --recipe sac --no-compile --wrappers own:Announcing --run-dir run"
    process = python(*line.split(), cwd=tmp_path, stderr=subprocess.DEVNULL)
    while process.stdout.readline() not in ("stepping\n", ""):
        pass
    process.terminate()
    finish(process, 143)
    assert supple.Agent.load(tmp_path / "run", wrappers=()).step_count > 0
