"""Copies that step in several processes."""

import copy
import os
import pickle
import signal
import sys
import threading
from dataclasses import replace

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import data_equivalence

import supple
from supple.envs.parallel import helper, opening, spread
from supple.envs.parallel.packing import pack_whole
from supple.envs.parallel.patches import is_patched
from supple.errors import EnvError, SettingError
from tests.support.agents import same_weights, tiny
from tests.support.durability import logged, python
from tests.support.parallel import Everything, Fragile
from tests.support.workers import is_gone, wait_until

posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX's signals")


def spread_of(agent):
    return agent._state.source.envs.spread


def envs_of(agent):
    return agent._state.callbacks.run.env


class Tuning(supple.Callback):
    def on_episode(self, run, event):
        run.env[event.env_index].unwrapped.gains["push"][0] *= 0.9

    def on_step(self, run, event):
        return {"x": event.info["inner"]["x"].sum()}


def test_weights_and_metrics_are_the_same_on_any_number_of_cores(tmp_path):
    settings = {"num_envs": 5, "max_episode_steps": 4, "log_info": ["inner.x"], "log_every": 20, "overlap": True}
    settings |= {"steps": 100, "eval_every": "auto", "eval_episodes": 3}
    agents = []
    for parallel in (1, 2, 4):
        with tiny(
            Everything, parallel=parallel, run_dir=tmp_path / str(parallel), callbacks=[Tuning()], **settings
        ) as a:
            assert len(spread_of(a).counts) == parallel if parallel > 1 else spread_of(a) is None
            agents.append(a.learn())
            assert parallel == 1 or len(a._state.evaluator.side_by_side[3].spread.counts) == min(parallel, 3)
    assert [same_weights(agents[0], other) for other in agents[1:]] == [True, True]
    assert logged(tmp_path / "1") == logged(tmp_path / "2") == logged(tmp_path / "4")
    assert {"rollout/success_rate", "eval/success_rate"} <= agents[2].metrics.keys()


def test_a_run_resumes_exactly_on_another_number_of_cores(tmp_path):
    settings = {"num_envs": 3, "resume_episodes": True}
    with tiny(Everything, parallel=2, **settings) as agent:
        agent.learn(33).save(tmp_path)
    with supple.Agent.load(tmp_path, Everything, parallel=3) as resumed:
        assert same_weights(resumed.learn(30), tiny(Everything, **settings).learn(63))


@pytest.mark.parametrize("name", ["Ant-v5", "Taxi-v4"])
def test_shipped_copies_move_in_the_middle_of_an_episode_and_come_back_for_a_callback(name):
    pytest.importorskip("mujoco")
    settings = {"num_envs": 4, "max_episode_steps": 6, "eval_every": 32, "eval_episodes": 3}
    with tiny(name, **settings) as moved, tiny(name, parallel=1, **settings) as still:
        for counts in ([1, 3], [2, 1, 1], [1, 1, 2]):
            spread_of(moved.learn(16)).arrange(counts)
            assert spread_of(moved).counts == counts
        assert [isinstance(env, gymnasium.Env) for env in envs_of(moved.learn(16))] == [True] * 4
        assert not spread_of(moved).may_move
        assert same_weights(moved.learn(16), still.learn(80))
        assert moved.metrics["eval/mean_reward"] == still.metrics["eval/mean_reward"]


MOVABLE = [name for name, spec in gymnasium.registry.items() if str(spec.entry_point).startswith(opening.CAN_MOVE)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MOVABLE)
def test_each_id_that_may_move_goes_on_exactly(name):
    try:
        env = gymnasium.make(name)
    except (ImportError, gymnasium.error.DependencyNotInstalled):
        pytest.skip("it cannot be made with these packages")
    assert not is_patched(gymnasium.spec(name))
    env.reset(seed=1), env.action_space.seed(1)
    actions = [env.action_space.sample() for _ in range(40)]

    def play(one, actions):
        steps = ((one.step(action), index) for index, action in enumerate(actions))
        return [copy.deepcopy((step, one.reset() if any(step[2:4]) or index == 20 else None)) for step, index in steps]

    play(env, actions[:12])
    moved = pickle.loads(pack_whole(env))
    assert data_equivalence(play(moved, actions[12:]), play(env, actions[12:]), exact=True)


def test_a_users_own_environment_stays_in_this_process_unless_asked():
    for env, more in ((Fragile, {}), ("Pendulum-v1", {"wrappers": [gymnasium.Wrapper]})):
        assert spread_of(tiny(env, num_envs=4, **more)) is None


@pytest.mark.parametrize(
    ("name", "target", "value"),
    [
        ("Acrobot-v1", "acrobot.AcrobotEnv.LINK_MASS_1", 2.0),
        ("Acrobot-v1", "acrobot.AcrobotEnv._terminal", lambda self: False),
        ("Pendulum-v1", "pendulum.DEFAULT_X", 0.1),
        ("Pendulum-v1", "pendulum.angle_normalize", lambda angle: angle),
    ],
)
def test_a_task_that_the_program_has_patched_stays_in_this_process(monkeypatch, name, target, value):
    assert spread_of(tiny(name, num_envs=2)).may_move
    monkeypatch.setattr(f"gymnasium.envs.classic_control.{target}", value)
    assert spread_of(tiny(name, num_envs=2)) is None
    with pytest.raises(SettingError, match="other processes would not have those changes"):
        tiny(name, num_envs=2, parallel=2)


def test_an_id_that_the_program_registers_for_a_shipped_class_is_known_to_other_processes(monkeypatch):
    spec = replace(gymnasium.spec("Pendulum-v1"), id="Moon-v0", kwargs={"g": 1.6})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with tiny(spec.id, num_envs=2, parallel=2) as agent:
        assert [env.unwrapped.g for env in envs_of(agent)] == [1.6, 1.6]


def test_a_shipped_simulator_that_cannot_move_is_timed_first(monkeypatch):
    monkeypatch.setattr(opening, "CAN_MOVE", ())
    monkeypatch.setattr(opening, "cores", lambda: 2)
    for worth, counts in ((10.0, None), (1e-9, [2, 2])):
        monkeypatch.setattr(opening, "WORTH_A_PROCESS", worth)
        with tiny("Pendulum-v1", num_envs=4) as agent:
            assert (spread_of(agent) and spread_of(agent).counts) == counts


def test_a_stand_in_reads_and_changes_its_copy(tmp_path):
    settings = {"num_envs": 3, "parallel": 2, "steps": 3, "eval_every": "auto", "eval_episodes": 2}
    with tiny(lambda: gymnasium.Wrapper(Fragile(tmp_path)), **settings).learn() as agent:
        here, there, beside = (env.unwrapped for env in envs_of(agent))
        assert here.pid == os.getpid() != there.pid == beside.pid
        assert not there.has_pytorch()
        there.table = {"masses": np.ones(3), "names": []}
        there.table["masses"][1] += 2
        there.table["masses"] *= 2
        there.table["names"].append("arm")
        beside.table = there.table
        assert beside.table["names"] == ["arm"]
        assert (1 + there.table["masses"]).tolist() == [3, 7, 3]
        assert np.array(there.table["masses"]).tolist() == copy.deepcopy(there.table)["masses"].tolist() == [2, 6, 2]
        assert (sorted(there.table), len(there.table), "names" in there.table) == (["masses", "names"], 2, True)
        assert type(there.render()) is np.ndarray
        assert envs_of(agent)[1].get_wrapper_attr("level") == 0
        assert not hasattr(there, "missing")
        pid = there.pid
    assert is_gone(pid)
    assert len(list(tmp_path.glob("closed-*"))) == 3 + 2
    with pytest.raises(EnvError, match="closed"):
        there.render()


def test_an_error_comes_with_the_users_traceback_and_the_run_is_saved_and_goes_on(tmp_path):
    with tiny(Fragile, num_envs=3, parallel=2, run_dir=tmp_path).learn(6) as agent:
        for failing in (2, 0):
            envs_of(agent)[failing].fault, envs_of(agent)[1].level = "raise", failing + 1
            with pytest.raises(KeyError, match="the user's own") as caught:
                agent.learn(9)
            if failing:
                assert "environments 1 to 2" in caught.value.__notes__[0]
                assert "in step\n    raise KeyError" in caught.value.__notes__[0]
        assert agent.learn(3).step_count == 9
    with supple.Agent.load(tmp_path, Fragile, parallel=1) as loaded, pytest.warns(supple.SuppleWarning, match="cut"):
        assert [env.level for env in envs_of(loaded.learn(3))] == [0, 1, 0]


@pytest.mark.parametrize(("fault", "message"), [("die", r"died \(exit status 3\)"), ("hang", "no answer in 0.5 s")])
def test_a_lost_process_is_replaced_and_only_its_episodes_are_cut(tmp_path, fault, message):
    with tiny(Fragile, num_envs=2, parallel=2) as agent:
        envs_of(agent)[1].level = 7
        agent.learn(6).save(tmp_path)
        lost, envs_of(agent)[1].fault = envs_of(agent)[1].pid, fault
        spread_of(agent).timeout = 0.5 if fault == "hang" else 60
        with pytest.warns(supple.SuppleWarning, match=f"environment 1 .*{message}.*replaced"):
            agent.learn(1)
        spread_of(agent).timeout = 60
        assert (agent.step_count, is_gone(lost), envs_of(agent)[1].level) == (7, True, 7)
        agent.learn(20)
        assert (agent.metrics["rollout/ep_rew_mean"][-1], agent.metrics["rollout/ep_len_mean"][-1]) == (5, 5)
        assert agent._trainer.replay.buffer.is_transition[1:10:2].tolist() == [True, True, True, False, True]


def test_a_process_that_keeps_dying_ends_the_run_after_a_save(tmp_path, monkeypatch):
    class Killing(supple.Callback):
        def on_step(self, run, event):
            run.env[1].fault = "die"

    monkeypatch.setattr(spread, "MOST_RESTARTS", 1)
    with (
        tiny(Fragile, num_envs=2, parallel=2, run_dir=tmp_path, callbacks=[Killing()]) as agent,
        pytest.warns(supple.SuppleWarning, match="replaced"),
        pytest.raises(EnvError, match="training stops"),
    ):
        agent.learn(100)
    assert supple.Agent.load(tmp_path, Fragile, parallel=1).step_count == 3


@posix
def test_two_ctrl_c_abandon_a_process_that_hangs(tmp_path, monkeypatch):
    class Hanging(supple.Callback):
        def on_step(self, run, event):
            if run.step_count == 6:
                run.env[1].fault = "hang"

    def interrupt(real):
        def begin(self, actions):
            real(self, actions)
            if self.steps == 3:
                signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)

        return begin

    monkeypatch.setattr(helper, "SETTLING_SECONDS", 0.1)
    monkeypatch.setattr(spread.Spread, "begin", interrupt(spread.Spread.begin))
    with tiny(Fragile, num_envs=2, parallel=2, run_dir=tmp_path, callbacks=[Hanging()]) as agent:
        with pytest.raises(KeyboardInterrupt):
            agent.learn(100)
        assert supple.Agent.load(tmp_path, Fragile, parallel=1).step_count == 6


KILLED = """
from tests.support.agents import tiny
from tests.support.parallel import Fragile
agent = tiny(Fragile, num_envs=3, parallel=3).learn(3)
agent._state.callbacks.run.env[2].fault = "hang"
print(flush=True)
agent.learn(3)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's view of processes")
def test_no_process_or_shared_memory_outlives_kill_9():
    with python("-c", KILLED) as process:
        assert process.stdout.readline() == "\n"
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        shared = [m.path for one in family for m in one.memory_maps() if m.path.startswith(("/dev/shm", "/SYSV"))]
        process.kill()
    assert (len(family), shared) == (5, [])  # each helper has a shell that takes its simulator's processes along
    wait_until(lambda: all(is_gone(one.pid) for one in family))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Fragile, {}, "num_envs"),
        (Fragile(), {}, "a class or a function"),
        (lambda: gymnasium.make_vec("Pendulum-v1", 2), {}, "steps its environments itself"),
    ],
)
def test_it_is_refused_where_it_cannot_be_obeyed(env, settings, message):
    with pytest.raises(SettingError, match=message):
        tiny(env, parallel=2, **settings)


def test_a_factory_that_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(EnvError, match=r"cannot be sent.*parallel=1"):
        tiny(lambda: lock and Fragile(), num_envs=2, parallel=2)
