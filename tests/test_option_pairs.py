"""Any two options work together or are refused with a reason.

Working means: train, save, load and go on bit for bit, while the environment sees its masks, bounds and limits kept.
"""

import itertools
import random
from functools import reduce

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from torch import nn

import supple
from examples.own_distribution import Kumaraswamy
from supple.config.tree import merge
from supple.recipes import RECIPES
from tests.run.test_user_code import Network
from tests.support.agents import TINY, same_weights
from tests.support.envs import Sampled

VECTOR = spaces.Box(-1, 1, (3,), np.float32)
MIXED = spaces.Dict(gears=spaces.MultiDiscrete([3, 6]), valve=VECTOR)


def identity(obs, action):
    return obs, action


def steady(obs):
    return [0.5, 0.2]


def penalty(learner, batch, terms):
    return terms["q"].square().mean()


class RewardModel(supple.Objective):
    logs, noise_size = ("reward_error",), 1

    def __init__(self, learner):
        super().__init__(learner)
        self.model = nn.Linear(learner.actions.size, 1)

    def critic_loss(self, learner, batch, terms):
        error = (self.model(batch.action) + terms["noise"] - batch.reward).square().mean()
        return error, {"reward_error": error}


class Encoder(Network):
    def __init__(self, space):
        super().__init__(3)

    def forward(self, obs):
        return super().forward(obs["state"] if isinstance(obs, dict) else obs)


class Judged(Sampled):
    """It fails on an action that breaks a promise: a mask, `action_bounds`, `max_action_change` or `action_repeat`."""

    def __init__(self, masked=False, bounds=(-1, 1), reach=2, repeat=1, **spaces):
        super().__init__(**spaces)
        self.masked, self.bounds, self.reach, self.repeat = masked, bounds, reach, repeat

    def action_masks(self):
        """Of each discrete entry, one value is forbidden, and another at the next step."""
        sizes = [3, 6] if isinstance(self.action_space, spaces.Dict) else [3]
        return np.concatenate([np.arange(size) != self.t % size for size in sizes]) if self.masked else None

    def step(self, action):
        choices, amounts = self.parts(action)
        assert not self.is_forbidden(choices)
        assert ((self.bounds[0] - 1e-6 <= amounts) & (amounts <= self.bounds[1] + 1e-6)).all()
        if self.t:
            chosen, before = self.parts(self.actions[-1])
            assert (abs(amounts - before) <= self.reach + 1e-6).all()
            holds = self.age < self.repeat and not self.is_forbidden(chosen)
            assert not holds or (np.array_equal(choices, chosen) and np.allclose(amounts, before, atol=1e-6))
        self.age = self.age + 1 if self.t and holds else 1
        return super().step(action)

    def parts(self, action):
        if isinstance(action, dict):
            return action["gears"], action["valve"]
        return (np.array([action]), np.empty(0)) if np.ndim(action) == 0 else (np.empty(0, int), action)

    def is_forbidden(self, choices):
        return self.masked and not self.action_masks()[choices + [0, 3][: len(choices)]].all()

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1) // 2 * (achieved_goal[..., 0] > 0)

    def demonstration(self):
        observations, actions = [self.observe() for _ in range(5)], [self.action_space.sample() for _ in range(4)]
        episode = {"observations": observations, "actions": actions, "rewards": [1.0] * 4, "terminations": [False] * 4}
        if self.bounds[1] < 1:
            episode["actions"] = np.clip(actions, *self.bounds)
        return episode | ({"action_masks": [np.ones_like(self.action_masks())] * 5} if self.masked else {})


class WithCost(gymnasium.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": self.unwrapped.t % 2}


def seeing(**more):
    return {"env_kwargs": {"observation_space": spaces.Dict({"state": VECTOR, **more})}}


SMALL = {"images": {"channels": [2], "features": 3}, "recurrent": {"size": 3, "length": 2, "burn_in": 1}}
OPTIONS = {
    "recipe": {name: {"recipe": name} for name in RECIPES},
    "observation": {
        "vector": {},
        "privileged": seeing(critic=VECTOR),
        "taught": seeing(critic=VECTOR) | {"teacher.group": "critic"},
        "image": seeing(view=spaces.Box(0, 255, (6, 6, 3), np.uint8)) | {"images.size": 4},
        "list": seeing(cars=spaces.Sequence(VECTOR)),
        "goal": seeing(achieved_goal=VECTOR, desired_goal=VECTOR) | {"replay.hindsight": 0.5},
        "redrawn goal": seeing(achieved_goal=VECTOR, desired_goal=VECTOR)
        | {"replay.hindsight": 0.5, "replay.hindsight_draws": 3},
    },
    "action": {
        "box": {},
        "discrete": {"env_kwargs": {"action_space": spaces.Discrete(3)}},
        "mixed": {"env_kwargs": {"action_space": MIXED}},
        "masked": {"env_kwargs": {"action_space": spaces.Discrete(3), "masked": True}},
        "mixed and masked": {"env_kwargs": {"action_space": MIXED, "masked": True}},
        "bounded": {"action_bounds": (0.1, 0.9), "env_kwargs": {"bounds": (0.1, 0.9)}},
        "unsquashed": {"actor.squash": False},
    },
    "time": {
        "none": {},
        "history": {"history": 2},
        "read": {"history": 2, "recurrent.read_history": True},
        "memory": {"recurrent.memory": True},
        "lstm": {"recurrent.memory": True, "recurrent.cell": "lstm"},
    },
    "head": {
        "own": {},
        **{head: {"critic": {"head": head, "atoms": 5}} for head in ("categorical", "quantile")},
        "huber": {"critic.loss": "huber"},
    },
    "rule": {
        "recipes": {},
        **{rule: {"critic.target_rule": rule} for rule in ("own", "mean", "subset", "auto")},
        "one": {"critic.count": 1},
    },
    "returns": {
        "one": {},
        "n-step": {"n_step": 3, "reward_scale": "auto"},
        "plain": {"temperature.in_backup": False},
        "heads": {"critic.discount_heads": 2, "n_step": 2},
        "measured": {"n_step": "auto", "min_n_step": 3, "final_gamma": 0.9, "actor.reduction": "auto"},
    },
    "optimiser": {
        "adam": {},
        "muon": {"actor.muon": True, "critic.muon": True},
        "rmsprop": {"actor.optimizer": "RMSprop", "critic.optimizer": "RMSprop", "critic.max_grad_norm": 1},
        "schedule": {"actor.schedule": "cosine", "critic.schedule": "linear", "steps": 40, "actor.target": True},
        "averaged": {"actor.average": 0.1, "actor.average_span": 0.5},
    },
    "noise": {
        "own": {},
        "mix": {"exploration.noise": [{"kind": "ou", "fade": 20}, {"kind": "none"}]},
        "parameter": {"exploration.noise": {"kind": "parameter"}},
    },
    "code": {
        "none": {},
        "modules": {"actor.encoder": Encoder, "critic.encoder": Encoder, "critic.network": Network},
        "mirror": {"symmetry": [identity], "critic.extra_loss": penalty},
        "objective": {"objectives": [RewardModel]},
        "distribution": {"actor.distribution": Kumaraswamy},
    },
    "updates": {
        "both": {},
        "actor": {"critic.learn": False},
        "critic": {"actor.learn": False},
        "overlap": {"overlap": True},
        "demonstrations": {"replay.demo_fraction": 0.5},
        "pretrained": {"pretraining.half_life": 5},
    },
    "control": {
        "none": {},
        "repeat": {"action_repeat": 3, "env_kwargs": {"repeat": 3}},
        "limited": {"max_action_change": 0.3, "actor.smoothness": 0.1, "env_kwargs": {"reach": 0.3}},
        "tracking": {"tracking": [(0, 1)]},
    },
    "base": {"none": {}, "PI": {"base": supple.PI([0, 1], 2, kp=0.5, ki=0.1)}, "code": {"base": steady}},
    "cost": {"none": {}, "limited": {"cost_limit": 100, "wrappers": [WithCost]}},
    "sampling": {"own": {}, "prioritised": {"replay.priority": 0.6}},
    "precision": {"float32": {}, "bf16": {"precision": "bf16"}, "normalised": {"normalize_observations": True}},
}


def settings_of(row):
    base = merge(TINY, SMALL | {"num_envs": 2, "batch_size": 8, "learning_starts": 10, "resume_episodes": True})
    return reduce(merge, (OPTIONS[option][choice] for option, choice in row), base)


# Listed here, and not taken from the table of refusals, so that a refusal which is added or lost shows here.
DETERMINISTIC = [("recipe", "td3"), ("recipe", "ddpg")]
ONE_CHOICE, PARTS = (
    [("action", "discrete"), ("action", "masked")],
    [("action", "mixed"), ("action", "mixed and masked")],
)
CHOICES = [*ONE_CHOICE, *PARTS]
MEMORY = [("recipe", "recurrent_sac"), ("time", "memory"), ("time", "lstm")]
HISTORY = [("time", "history"), ("time", "read")]
BASES = [("base", "PI"), ("base", "code")]
CONFLICTS = [  # each of the first with each of the second, and words of the reason
    (CHOICES, DETERMINISTIC, "needs continuous actions"),
    ([*CHOICES, *DETERMINISTIC], [("code", "distribution")], "for a stochastic actor with continuous actions"),
    (CHOICES, [("observation", "taught")], "suggests a Box of floats"),
    (CHOICES, [("noise", "mix")], "noise need continuous actions"),
    (PARTS, [("code", "mirror")], "and no other action"),
    ([("action", "masked")], [("code", "mirror")], "mask"),
    (ONE_CHOICE, [("control", "limited")], "calms continuous actions"),
    ([("code", "mirror")], [("control", "limited"), ("control", "tracking")], "cannot map what"),
    ([("control", "tracking")], [("observation", "goal"), ("observation", "redrawn goal")], "under the real one"),
    (MEMORY, HISTORY, "already holds the past"),
    (MEMORY, [("observation", "goal"), ("observation", "redrawn goal")], "relabels single steps"),
    ([("sampling", "prioritised")], [("observation", "goal"), ("observation", "redrawn goal")], "no one priority"),
    ([("precision", "bf16")], [*MEMORY, ("time", "read"), ("observation", "list")], "runs in float32"),
    ([("head", "huber")], [("recipe", "tqc"), ("recipe", "fast_sac")], "is the scalar head's"),
    (BASES, CHOICES, "Box of floats"),
    (BASES, [("code", "mirror"), ("observation", "goal"), ("observation", "redrawn goal")], "What `base` would do"),
    ([("cost", "limited")], [("updates", "actor"), ("updates", "critic")], "have to learn"),
    ([("recipe", "tqc")], [("head", "categorical")], "drops quantiles"),
    ([("recipe", "redq")], [("rule", "one")], "cannot be larger than"),
    ([("recipe", "ddpg")], [("rule", "subset")], "cannot be larger than"),
    ([("recipe", "droq")], [("code", "modules")], "belongs to the built-in layers"),
]
REASONS = {frozenset(pair): words for *sides, words in CONFLICTS for pair in itertools.product(*sides)}


def is_refused(row):
    return any(frozenset(pair) in REASONS for pair in itertools.combinations(row, 2))


def covering_rows():
    """Rows without a conflict that hold every other pair between them, and the pairs that conflict."""
    choices = [(option, choice) for option in OPTIONS for choice in OPTIONS[option]]
    uncovered = [pair for pair in itertools.combinations(choices, 2) if pair[0][0] != pair[1][0]]
    refused = [pair for pair in uncovered if is_refused(pair)]
    uncovered, rows, rng = dict.fromkeys(pair for pair in uncovered if pair not in refused), [], random.Random(0)
    while uncovered:
        row = list(next(iter(uncovered)))
        for option in rng.sample(list(OPTIONS), len(OPTIONS)):
            if option not in dict(row):
                candidates = [(option, choice) for choice in OPTIONS[option]]
                candidates.sort(key=lambda new: -sum((new, old) in uncovered or (old, new) in uncovered for old in row))
                row.append(next(new for new in candidates if not is_refused(sorted([*row, new], key=choices.index))))
        rows.append(sorted(row, key=choices.index))
        for pair in itertools.combinations(rows[-1], 2):
            uncovered.pop(pair, None)
    return rows, refused


ROWS, REFUSED_PAIRS = covering_rows()


def name(row):
    return "-".join(choice for _, choice in row)


@pytest.mark.parametrize("row", ROWS, ids=name)
def test_options_train_save_load_and_resume_together(row, tmp_path):
    settings = settings_of(row)
    agent, env = supple.Agent(Judged, **settings), Judged(**settings.get("env_kwargs", {}))
    obs = env.reset(seed=0)[0]
    if {("updates", "demonstrations"), ("updates", "pretrained")} & set(row):
        agent.add_demonstrations([env.demonstration()])
    if ("updates", "pretrained") in row:
        agent.pretrain(3)
    agent.learn(16)
    assert set(agent.metrics["train/skipped_updates"]) == {0}
    agent.save(tmp_path / "checkpoint")
    agent.policy.save(tmp_path / "policy")
    policy = supple.load_policy(tmp_path / "policy", trust_code=True)
    action, state = policy.predict(obs, action_masks=env.action_masks())
    np.testing.assert_equal(action, agent.predict(obs, action_masks=env.action_masks())[0])
    assert np.isfinite(agent.value(obs, action)).all()
    for _ in range(4):
        action, state = policy.predict(env.step(action)[0], state, deterministic=False, action_masks=env.action_masks())
    supple.evaluate(policy, env, 1)
    loaded = supple.Agent.load(tmp_path / "checkpoint", trust_code=True, env_kwargs=settings.get("env_kwargs", {}))
    assert same_weights(agent.learn(6), loaded.learn(6))


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS, ids=name)
def test_options_learn_the_same_on_two_cores(row):
    settings = settings_of(row) | {"eval_every": "auto", "eval_episodes": 2, "steps": 20}
    with supple.Agent(Judged, **settings) as one, supple.Agent(Judged, parallel=2, **settings) as two:
        assert same_weights(one.learn(), two.learn())
        assert one.metrics["eval/mean_reward"] == two.metrics["eval/mean_reward"]


@pytest.mark.parametrize("pair", REFUSED_PAIRS, ids=name)
def test_the_other_pairs_are_refused_at_construction_with_the_reason(pair):
    with pytest.raises(supple.SuppleError, match=REASONS[frozenset(pair)]):  # noqa: PT012
        agent = supple.Agent(Judged, **{"recipe": "sac"} | settings_of(pair))
        if pair == (("action", "masked"), ("code", "mirror")):  # a mask shows only when the environment is reset
            agent.learn(1)


@pytest.mark.parametrize(
    ("settings", "message"), [({"actor.norm": "batch"}, "no batch"), ({"critic.dropout": 0.1}, "Dropout would")]
)
def test_batch_norm_is_refused_in_an_actor_and_with_dropout(settings, message):
    with pytest.raises(supple.SuppleError, match=message):
        supple.Agent(Sampled, "frugal", **settings)


def test_a_second_direction_with_memory_is_refused():
    with pytest.raises(supple.SuppleError, match="cannot read a second direction"):
        supple.Agent(Sampled, "recurrent_sac", recurrent={"bidirectional": True})
