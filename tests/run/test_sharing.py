"""Sharing the cores out. The clocks are made up, so that a busy machine changes nothing."""

import itertools

import gymnasium
import pytest

from supple.run import hint, sharing
from supple.run.sharing import Plan, Timing, expected_seconds
from tests.support.agents import same_weights, tiny

SETTINGS = {"num_envs": 4, "overlap": True, "updates_per_step": 0.25}


def spread_of(agent):
    return agent._state.source.envs.spread


def with_timings(monkeypatch, timing_of):
    def time(self, *window):
        yield
        return timing_of(self)

    def is_prepared(self, real=sharing.Spread.is_prepared):
        for helper in self.helpers:
            helper.process.wait(60 * helper.owes_answer)
        return real(self)

    monkeypatch.setattr(sharing._Search, "_time", time)
    monkeypatch.setattr(sharing.Spread, "is_prepared", is_prepared)
    monkeypatch.setattr(sharing, "cores", lambda: 2)
    monkeypatch.setattr(sharing, "FIRST_REST", 1e9)
    monkeypatch.setattr(sharing, "WORTH_A_LOOK", 0)


@pytest.mark.parametrize(
    ("alone", "spread", "counts", "helpers"),
    [
        (Timing(8e-3, 8e-3, 4e-3), Timing(6e-3, 8e-3, 4e-3), [1, 3], 1),
        (Timing(8e-3, 8e-3, 4e-3), Timing(8e-3, 8e-3, 4e-3), [4], 1),  # it did not pay after all
        (Timing(8e-3, 8e-3, 4e-3), Timing(6e-3, 8e-3, 4e-3, has_a_core=False), [4], 1),  # at another run's cost
        (Timing(8e-3, 8e-3, 4e-3, has_a_core=False), None, [4], 0),
        (Timing(4e-3, 1e-4, 4e-3), None, [4], 0),  # the update needs the second core
    ],
)
def test_copies_move_where_it_is_measured_to_pay(monkeypatch, alone, spread, counts, helpers):
    with_timings(monkeypatch, lambda search: spread if search.spread.remotes else alone)
    monkeypatch.setattr(sharing._Search, "_spread_the_warm_up", lambda self, spread: ())
    with tiny("Pendulum-v1", **SETTINGS).learn(80) as agent:
        assert (spread_of(agent).counts, len(spread_of(agent).helpers)) == (counts, helpers)
        assert same_weights(agent, tiny("Pendulum-v1", parallel=1, **SETTINGS).learn(80))


def test_the_warm_up_takes_the_cores_until_the_updates_need_them(monkeypatch):
    with_timings(monkeypatch, lambda search: Timing(4e-3, 1e-3, 4e-3 * bool(search.schedule.updater.count)))
    with tiny("Pendulum-v1", learning_starts=40, **SETTINGS) as agent:
        agent._trainer.accelerator.threads = 2
        agent._supervisor.sharing.search.usual = Plan(2)
        assert [spread_of(agent.learn(steps)).counts for steps in (32, 80)] == [[2, 2], [4]]


def test_no_plan_changes_a_result(monkeypatch):
    def search(self):
        for plan in itertools.cycle([Plan(1), Plan(2, updates_last=True), Plan(2), Plan(1, updates_last=True)]):
            self._apply(plan)
            yield

    monkeypatch.setattr(sharing._Search, "_search", search)
    changing, plain = (tiny("Pendulum-v1", compile=True, parallel=own, **SETTINGS).learn(80) for own in (None, 1))
    assert changing._trainer.updater.is_compiled
    assert same_weights(changing, plain)


def test_the_expected_time_is_that_of_the_busiest_core():
    timing = Timing(0, stepping=1.6, updating=0.4)
    expected = [expected_seconds(timing, counts, 1, overlaps=True) for counts in ([16], [8, 8], [6, 10], [2, 14])]
    assert expected == pytest.approx([2.0, 1.2, 1.0, 1.4], abs=1e-3)
    assert expected_seconds(timing, [6, 10], 1, overlaps=False) == pytest.approx(1.4, abs=1e-3)


@pytest.mark.parametrize(
    ("computes", "settings", "expected"),
    [
        (True, {"num_envs": 4}, "num_envs=4, parallel=2 (--num-envs 4 --parallel 2) would take about 2.0 times"),
        (False, {"num_envs": 4}, "parallel=4 (--num-envs 4 --parallel 4) would take about 4.0 times"),
        (True, {}, "num_envs=16, parallel=2"),
        (True, {"num_envs": 4, "parallel": 1}, None),
    ],
)
def test_a_slow_environment_of_ones_own_gets_the_line_to_write(monkeypatch, capsys, computes, settings, expected):
    clock = [0.0]

    class Slow(gymnasium.Wrapper):
        def step(self, action):
            clock[0] += 0.1
            return super().step(action)

    for name in ("run.hint", "core.schedule", "envs.stepper"):
        monkeypatch.setattr(f"supple.{name}.perf_counter", lambda: clock[0])
    monkeypatch.setattr("supple.envs.stepper.thread_time", lambda: clock[0] * computes)
    monkeypatch.setattr("supple.run.progress.LINE_SECONDS", 1e-9)
    monkeypatch.setattr(hint, "SETTLED_UPDATES", 0)
    monkeypatch.setattr(hint, "cores", lambda: 2)
    tiny(lambda: Slow(gymnasium.make("Pendulum-v1")), "sprint", progress=True, learning_starts=99, **settings).learn(40)
    shown = capsys.readouterr().err
    assert shown.count("Hint") == (expected is not None)
    assert (expected or "") in shown
