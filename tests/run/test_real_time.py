"""`control_period`. No test here depends on how soon a thread runs: each waits for what it needs."""

import gc
import sys
import threading
import time

import numpy as np
import pytest
import torch

import supple
from supple.store.checkpoints import Checkpoints
from supple.system import metronome
from tests.run.test_ending import fail
from tests.support.agents import tiny, trainer_of
from tests.support.durability import At
from tests.support.hardware import RESET, SAFE, Rig

pytestmark = pytest.mark.filterwarnings("ignore:.*began late")
PERIOD, PATIENCE = 0.001, 60


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Clock:
    now = 100.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + 0.01


def test_the_beat_does_not_drift_and_a_late_step_is_not_made_up_for(monkeypatch):
    monkeypatch.setattr(metronome, "time", clock := Clock())
    beat, starts = metronome.Metronome(1), []
    for work in (0.3, 0.7, 2.5, 0.1, 0.1):
        beat.wait()
        starts.append(clock.now - 100)
        clock.now += work
    assert starts == pytest.approx([0, 1.01, 2.01, 4.51, 5.52])
    assert beat.take_metrics() == pytest.approx({"time/late_steps": 1, "time/largest_gap": 2.5})


@pytest.mark.parametrize(("within", "after", "cure"), [(2, 0, "`step` itself"), (0, 2, "did not get a core")])
def test_many_late_steps_get_one_message_with_the_cure(monkeypatch, within, after, cure):
    monkeypatch.setattr(metronome, "time", clock := Clock())
    beat = metronome.Metronome(1)
    with pytest.warns(supple.SuppleWarning, match=cure) as said:
        [(beat.wait(), clock.sleep(within), beat.stepped(), clock.sleep(after)) for _ in range(300)]
    assert len(said) == 1


@pytest.mark.parametrize("event", ["on_update_end", "on_log", "checkpoint"])
def test_the_actor_goes_on_while_the_learner_is_busy_and_no_step_is_lost(event, tmp_path, monkeypatch):
    rig, callback, commit, has_blocked = Rig(), supple.Callback(), Checkpoints.commit, threading.Event()

    def block(*_):
        if rig.times:
            has_blocked.set()
            wait_until(lambda: len(rig.times) >= 40)

    rig.faults[25] = lambda: wait_until(has_blocked.is_set)
    monkeypatch.setattr(Checkpoints, "commit", lambda *all: (event == "checkpoint" and block(), commit(*all))[1])
    setattr(callback, event, block)
    settings = {"log_every": 10, "checkpoint_every": 10, "log_info": "number", "run_dir": tmp_path}
    agent = tiny(rig, control_period=PERIOD, safe_action=SAFE, callbacks=[callback], **settings).learn(40)
    assert (agent.step_count, rig.actions.count(SAFE)) == (40, 1)
    assert agent.metrics["info/number"] == [5.5, 15.5, 25.5, 35.5]
    buffer = trainer_of(agent).replay.buffer
    np.testing.assert_allclose(5 + 5 * buffer.action[buffer.is_transition, 0], rig.actions[:-1], atol=1e-5)
    assert agent.metrics["time/updates_behind"][-1] + trainer_of(agent).updater.count == 10
    assert rig.times[6] - rig.times[0] > 5 * PERIOD


def test_the_learner_works_during_a_step_that_waits_and_the_actor_gets_its_weights():
    class Bias(supple.Callback):
        def on_update_end(self, run, event):
            run.learner.actor.head.bias.data[0] = 1e3

    agent = tiny(rig := Rig(), control_period=PERIOD, callbacks=[Bias()])
    rig.faults = {step: lambda: wait_until(lambda: trainer_of(agent).updater.count >= 4) for step in (29, 30)}
    rig.faults[31] = rig.faults[32] = lambda: time.sleep(0.05)
    agent.learn(35)
    assert rig.actions[-1] == 10


def test_all_native_code_is_built_before_the_first_step(monkeypatch):
    from supple.accel import trace

    agent = tiny(rig := Rig(), control_period=PERIOD, compile=True, actor={"delay": 2})
    steps, real = [], trace.trace
    monkeypatch.setattr(trace, "trace", lambda *all: (steps.append(len(rig.commands)), real(*all))[1])
    rig.faults[29] = lambda: wait_until(lambda: trainer_of(agent).updater.count >= 4)
    agent.learn(30)
    assert set(steps) == {0}


def test_an_error_of_the_learner_ends_the_run_and_python_is_left_as_it_was(tmp_path):
    before = sys.getswitchinterval(), gc.isenabled(), threading.active_count()
    settings = {"control_period": PERIOD, "safe_action": SAFE, "run_dir": tmp_path}
    with pytest.raises(RuntimeError, match="mine"):
        tiny(rig := Rig(), callbacks=[At(5, fail)], **settings).learn(10**6)
    assert rig.commands[-1] == SAFE
    assert (sys.getswitchinterval(), gc.isenabled(), threading.active_count()) == before
    assert supple.Agent.load(tmp_path, Rig()).learn(3).step_count == 8


def test_an_episode_does_not_outlast_a_call_of_learn_and_the_run_says_that_it_is_not_repeatable(capsys):
    tiny(rig := Rig(), control_period=PERIOD, progress=True).learn(3).learn(2)
    assert [index for index, command in enumerate(rig.commands) if command == RESET] == [0, 4]
    assert "no two runs are the same" in capsys.readouterr().err


def test_an_own_loop_is_paced_and_learns_meanwhile(tmp_path):
    rig = Rig(length=99)
    with tiny(supple.Spaces(rig.observation_space, rig.action_space), control_period=PERIOD, run_dir=tmp_path) as agent:
        obs = rig.reset()[0]
        for step in range(40):
            following, reward, *_ = rig.step(action := agent.act(obs, episode_start=step == 0))
            agent.observe(obs, action, reward, obs := following, False, False)
            if step == 30:
                agent.save(tmp_path / "middle")
        wait_until(lambda: trainer_of(agent).updater.count == 10)
    assert rig.times[9] - rig.times[0] > 8 * PERIOD
    assert [supple.Agent.load(path).step_count for path in (tmp_path / "middle", tmp_path)] == [31, 40]
    assert torch.equal(trainer_of(agent).replay.buffer.obs["obs"][:41, 1], torch.arange(41.0))


def test_evaluation_is_paced_and_a_periodic_one_is_refused():
    supple.evaluate(lambda obs: [5], rig := Rig(), 1, control_period=0.01)
    assert rig.times[-1] - rig.times[0] > 0.055
    with pytest.raises(supple.SuppleError, match="cannot wait for an evaluation"):
        tiny(Rig, control_period=PERIOD, eval_every=10)
    config = supple.Agent("Pendulum-v1", control_period=0.05).config
    assert (config.num_envs, config.eval_every, config.resume_episodes) == (1, 0, False)


@pytest.mark.parametrize(
    ("recipe", "period", "given", "updates"),
    [
        ("sprint", 0.01, {}, 2),
        ("sprint", 60, {}, 4),
        ("frugal", 0.001, {}, 1),
        ("sac", 0.02, {}, 1),
        ("sprint", 0.02, {"updates_per_step": 0.5}, 0.5),
    ],
)
def test_the_time_between_two_steps_goes_to_further_updates(recipe, period, given, updates):
    with supple.Agent(Rig(), recipe, control_period=period, **given) as agent:
        assert agent.config.updates_per_step == updates
