"""`cost_limit`, on a task whose answer is known."""

import gymnasium
import numpy as np
import pytest
import torch

import supple
from supple.features.cost.critic import VALUE_OF_A_COST
from supple.features.cost.multiplier import AIM, Multiplier
from supple.report.findings import findings
from supple.report.reading import read_runs
from tests.support.agents import same_weights, tiny
from tests.support.envs import UNIT, Constant

ABOVE = "above `cost_limit`"
quietly = pytest.mark.filterwarnings(f"ignore:.*{ABOVE}")


class Throttle(gymnasium.Env):
    """An action a earns a, and costs (a + 1)² / 4, each in its own unit. An episode has five steps."""

    observation_space = action_space = UNIT

    def __init__(self, reward=1.0, cost=1.0):
        self.units = reward, cost

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t, (reward, cost) = self.t + 1, self.units * np.array([action[0], (action[0] + 1) ** 2 / 4])
        return np.zeros(1, np.float32), reward, False, self.t == 5, {"cost": cost}


class Costly(Constant):
    def step(self, action):
        return *super().step(action)[:4], {"cost": 3.0}


class SixValues(Constant):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward, 3.0, *rest


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::supple.SuppleWarning")
@pytest.mark.parametrize(("reward", "cost"), [(1, 1), (1e3, 1e-3)])
def test_the_policy_goes_near_the_limit_in_any_units(reward, cost):
    settings = {"num_envs": 8, "gamma": 0.5, "updates_per_step": 1, "learning_starts": 500, "compile": True}
    agent = tiny(lambda: Throttle(reward, cost), "sprint", cost_limit=2 * cost, **settings).learn(12_000)
    assert 1 < agent.evaluate(1, Throttle(reward, cost)).mean_cost / cost <= 2  # with no limit it would be 5


@quietly
def test_the_critic_learns_the_discounted_cost_also_beside_a_log_that_has_none():
    settings = {"gamma": 0.5, "tau": 0.2, "critic.lr": 0.01, "updates_per_step": 5, "actor.delay": 50}
    agent = tiny(Costly, cost_limit=1, **settings)
    log = {"observations": np.zeros((6, 1)), "actions": np.zeros((5, 1)), "rewards": np.ones(5)}
    agent.add_demonstrations([log | {"terminations": np.zeros(5, bool)}])
    critic = agent.learn(50).learner.objectives["CostCritic"].critic
    values = critic({"obs": torch.zeros(1, 1)}, torch.zeros(1, 1, 1)) * 3 / VALUE_OF_A_COST
    assert values.flatten().tolist() == pytest.approx([6, 6], rel=0.1)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_the_multiplier_settles_where_the_cost_is_the_one_aimed_at(unit):
    multiplier = Multiplier()
    for _ in range(1000):  # a policy whose episodes of 100 steps cost 300 over the multiplier
        multiplier.follow(unit * 300 / multiplier.value, 100, 100)
        multiplier.adjust(25 * unit, unit, 100, 50)
    assert 300 / multiplier.value == pytest.approx(AIM * 25, rel=0.01)


@pytest.mark.parametrize("env", [Costly, SixValues])
def test_an_evaluation_has_the_cost_of_an_episode(env):
    assert supple.evaluate(lambda obs: [0], env, 3, num_envs=2).mean_cost == 15
    assert supple.evaluate(lambda obs: [0], Constant).mean_cost is None


@pytest.mark.parametrize("eval_every", [0, 20])
@pytest.mark.parametrize("limit", [14, 15])
def test_above_the_limit_a_policy_is_not_the_best_and_stops_no_run_and_the_run_says_so(
    tmp_path, recwarn, eval_every, limit
):
    settings = {"stop_at_return": 1, "eval_every": eval_every, "eval_episodes": 1, "updates_per_step": 0}
    agent = tiny(SixValues, cost_limit=limit, run_dir=tmp_path, log_every=20, **settings).learn(200)
    is_kept = limit == 15
    assert (agent.step_count < 200, (tmp_path / "best.safetensors").exists()) == (is_kept, is_kept)
    assert any(ABOVE in str(said.message) for said in recwarn) != is_kept
    assert any(ABOVE in found for found in findings(*read_runs([tmp_path]))) != is_kept
    assert set(agent.metrics["rollout/ep_cost_mean"]) == {15}


@quietly
@pytest.mark.filterwarnings("ignore:The environment cannot be put back")
@pytest.mark.parametrize(("limit", "stays"), [(21, True), (15, False)])
def test_a_best_policy_gives_way_once_the_limit_is_tighter_than_it_was_held_to(tmp_path, limit, stays):
    settings = {"eval_every": 20, "eval_episodes": 1, "updates_per_step": 0, "run_dir": tmp_path}
    tiny(SixValues, cost_limit=20, **settings).learn(20).close()
    supple.Agent.load(tmp_path, SixValues, run_dir=tmp_path, cost_limit=limit).learn(20).close()
    assert supple.load_policy(tmp_path, best=True).step_count == (20 if stays else 40)


@quietly
def test_a_run_resumes_exactly_and_may_change_its_limit_but_not_drop_it(tmp_path):
    agent = tiny(Throttle, "frugal", cost_limit=0.5, resume_episodes=True).learn(33)
    agent.save(tmp_path)
    assert same_weights(agent.learn(10), supple.Agent.load(tmp_path, Throttle).learn(10))
    assert supple.Agent.load(tmp_path, Throttle, cost_limit=9).learn(1).metrics["train/cost_limit"][-1] == 9
    with pytest.raises(supple.SuppleError, match="cost_limit"):
        supple.Agent.load(tmp_path, Throttle, cost_limit=None)


def test_an_own_loop_passes_the_cost():
    agent, obs = tiny(supple.Spaces(UNIT, UNIT), cost_limit=9, log_every=2), np.zeros(1)
    with pytest.raises(supple.SuppleError, match="pass `cost`"):
        agent.observe(obs, obs, 0, obs, False, False)
    for is_last in (False, True):
        agent.observe(obs, obs, 0, obs, False, is_last, cost=2)
        agent.update()
    assert agent.metrics["rollout/ep_cost_mean"] == [4]


@pytest.mark.parametrize(("env", "message"), [(Constant, "gives no cost"), (lambda: Throttle(cost=-1), "Give 0 where")])
def test_a_missing_or_negative_cost_is_named(env, message):
    with pytest.raises(supple.SuppleError, match=message):
        tiny(env, cost_limit=1).learn(5)


@pytest.mark.parametrize(
    ("recipe", "given", "entropy"),
    [("sprint", {}, -3.75), ("sac", {}, -1), ("frugal", {"temperature.entropy_ratio": 2}, -2)],
)
def test_under_a_limit_the_policy_may_grow_narrow(recipe, given, entropy):
    with supple.Agent(Throttle, recipe, cost_limit=1, **given) as agent:
        assert agent.learner.temperature.target_entropy == entropy
