import gymnasium
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import supple
from supple.system.seeds import derive_seed
from tests.support.agents import tiny
from tests.support.envs import Constant


class Results(supple.Callback):
    def __init__(self):
        self.seen = []

    def on_evaluation(self, run, event):
        self.seen.append(event)


def length_of_an_episode(policy, seed):
    env = gymnasium.make("CartPole-v1")
    obs, length, ended = env.reset(seed=seed)[0], 0, False
    while not ended:
        obs, _, terminated, truncated, _ = env.step(policy.predict(obs)[0])
        length, ended = length + 1, terminated or truncated
    return length


def test_periodic_episodes_run_side_by_side_and_none_is_stepped_past_its_end(monkeypatch):
    steps, step, results = [], CartPoleEnv.step, Results()
    monkeypatch.setattr(CartPoleEnv, "step", lambda *arguments: steps.append(1) or step(*arguments))
    agent = tiny("CartPole-v1", num_envs=8, eval_every=40, eval_episodes=8, callbacks=[results]).learn(40)
    (result,) = results.seen
    assert len(set(result.lengths)) > 1
    assert len(steps) == 40 + sum(result.lengths)
    seed = derive_seed(agent.config.seed, "periodic", 40)
    alone = [length_of_an_episode(agent.policy, derive_seed(seed, "copy", copy)) for copy in range(8)]
    assert sorted(result.returns) == sorted(alone)


@pytest.mark.parametrize("own_code", [{"wrappers": [gymnasium.Wrapper]}, {"env": CartPoleEnv}])
def test_a_users_code_gets_only_one_more_copy(own_code, monkeypatch):
    made, make = [], CartPoleEnv.__init__
    monkeypatch.setattr(CartPoleEnv, "__init__", lambda *arguments: made.append(1) or make(*arguments))
    tiny(**{"env": "CartPole-v1"} | own_code, num_envs=4, eval_every=40, eval_episodes=3).learn(40)
    assert len(made) == 5


def vector_of_four():
    return gymnasium.vector.SyncVectorEnv([CartPoleEnv] * 4)


@pytest.mark.parametrize(
    ("env", "settings", "every"),
    [
        (CartPoleEnv, {}, 0),
        (CartPoleEnv, {"num_envs": 4}, "auto"),
        (CartPoleEnv, {"num_envs": 4, "eval_every": 0}, 0),
        (vector_of_four, {"num_envs": 4}, 0),
    ],
)
def test_whoever_asks_for_several_copies_gets_evaluations(env, settings, every, tmp_path):
    agent = supple.Agent(env, compile=False, **settings)
    agent.save(tmp_path)
    assert agent.config.eval_every == supple.Agent.load(tmp_path, env).config.eval_every == every


@pytest.mark.parametrize(("limit", "evaluations"), [(None, 0), (15, 1), (10, 2)])
def test_such_evaluations_wait_for_an_episode_to_end(limit, evaluations, monkeypatch):
    monkeypatch.setattr("supple.run.supervisor.LONG_EPISODE", 10)
    results = Results()
    tiny(Constant, env_kwargs={"limit": limit}, num_envs=2, eval_every=20, callbacks=[results]).learn(40)
    assert len(results.seen) == evaluations


def test_envpools_episodes_run_side_by_side_too():
    pytest.importorskip("envpool")
    agent = tiny("envpool:CartPole-v1", num_envs=4, eval_every=40, eval_episodes=3).learn(40)
    assert agent._state.evaluator.side_by_side[3].spaces.num_envs == 3


def test_the_many_episodes_that_confirm_a_stop_run_on_as_many_copies_as_training_has():
    with tiny("CartPole-v1", num_envs=12, eval_every=48, eval_episodes=5, stop_at_return=1) as agent:
        assert agent.learn(480).step_count == 48
        assert sorted(agent._state.evaluator.side_by_side) == [5, 12]
        assert agent._state.selector.score.episodes == 5 + 5 + 5 * 12  # the 70 that a run has to see
