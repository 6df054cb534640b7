"""For each setting, a value that has to change what a tiny run does, and the other settings under which it applies."""

from functools import reduce

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from examples.own_distribution import Kumaraswamy
from supple.config.tree import merge
from tests.support.agents import TINY
from tests.support.envs import Sampled
from tests.test_option_pairs import RewardModel

VECTOR = spaces.Box(-1, 1, (3,), np.float32)
GROUPS = {
    "extra": spaces.Dict(state=VECTOR, extra=VECTOR),
    "list": spaces.Dict(state=VECTOR, cars=spaces.Sequence(VECTOR, seed=0)),
    "image": spaces.Box(0, 255, (16, 16, 1), np.uint8),
    "depth": spaces.Box(0, 1, (8, 8, 1), np.float32),
    "goal": spaces.Dict(state=VECTOR, achieved_goal=spaces.Box(0, 1, (1,)), desired_goal=spaces.Box(0, 1, (1,))),
}


class Bench(Sampled):
    """All copies write each step into one `record`."""

    record: list = []  # noqa: RUF012

    def __init__(self, sees=None, pay=1.0):
        super().__init__(GROUPS.get(sees), length=5)
        self.pay = pay

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        Bench.record.append((self.t, self.pay, *np.ravel(action).tolist()))
        return obs, self.pay * reward, terminated, truncated, {"heat": self.t, "cost": 1.0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.abs(achieved_goal - desired_goal).sum(-1) > 0.3)

    def demonstration(self):
        self.reset(seed=0)
        observations, actions = [self.observe() for _ in range(9)], self.np_random.uniform(-1, 1, (8, 2))
        rewards = [self.reward(action) for action in actions]
        return {"observations": observations, "actions": actions, "rewards": rewards, "terminations": [False] * 8}


def other_bench(**keywords):
    return Bench(**keywords, pay=3.0)


class Halved(gymnasium.ActionWrapper):
    def action(self, action):
        return action / 2


class Own(nn.Sequential):
    def __init__(self, inputs, gain=1.0):
        super().__init__(nn.Linear(inputs if isinstance(inputs, int) else 3, 4))
        self.gain = gain

    def forward(self, x):
        return self.gain * super().forward(x)


def actor_penalty(learner, batch, terms):
    return terms["policy_action"].mean()


def critic_penalty(learner, batch, terms):
    return terms["q"].mean()


def mirror(obs, action):
    return {name: -x for name, x in obs.items()} if isinstance(obs, dict) else -obs, -action


def steady(obs):
    return np.float32([0.2, -0.2])


def sees(kind):
    return {"env_kwargs": {"sees": kind}}


FAST = {"lr": 0.02}  # so that a few updates show in the actions
BASE = merge(
    TINY,
    {"recipe": "sac", "steps": 22, "learning_starts": 10, "updates_per_step": 0.5, "batch_size": 8, "log_every": 11}
    | {"actor": FAST, "critic": FAST, "resume_episodes": True, "recurrent": {"size": 3, "length": 2, "burn_in": 1}}
    | {"images": {"channels": [2], "features": 3}},
)
MEMORY, SCHEDULED = {"recurrent.memory": True}, {"actor.schedule": "linear"}
TD3 = {"actor.deterministic": True, "temperature.initial": 0, "actor.target": True}
QUANTILES = {"critic.head": "quantile", "critic.atoms": 5}
SHOWN, PRETRAINED = {"label": "shown"}, {"pretraining.updates": 4}  # these two also add a demonstration
DEPTH, TAUGHT = sees("depth") | {"images.groups": "obs"}, sees("extra") | {"teacher.group": "extra"}


def _of_a_network(net):
    target = {"actor.target": True}
    return {
        "hidden": ([8],),
        "activation": ("tanh",),
        "norm": ("layer",),
        "observations": (["state"], sees("extra")),
        "encoder": (Own,),
        "encoder_kwargs": ({"gain": 2}, {f"{net}.encoder": Own}),
        "network": (Own,),
        "network_kwargs": ({"gain": 2}, {f"{net}.network": Own}),
        "optimizer": ("SGD",),
        "optimizer_kwargs": ({"momentum": 0.9}, {f"{net}.optimizer": "SGD"}),
        "lr": (0.001,),
        "betas": ([0.5, 0.5],),
        "eps": (0.1,),
        "weight_decay": (0.5,),
        "muon": (True,),
        "schedule": ("cosine",),
        "end_factor": (0.5, {f"{net}.schedule": "linear"}),
        "max_grad_norm": (1e-7,),
        "learn": (False,),
        "delay": (2,),
        "tau": (0.5, target),
        "target_period": (3, target),
        "extra_loss": (actor_penalty if net == "actor" else critic_penalty,),
    }


_CHANGES = {
    "recipe": ("td3",),
    "env": (other_bench,),
    "env_kwargs": ({"pay": 2.0},),
    "wrappers": ([Halved],),
    "num_envs": (2,),
    "max_episode_steps": (3,),
    "action_bounds": ([-0.01, 0.01],),
    "action_repeat": (2,),
    "max_action_change": (0.001,),
    "tracking": ([(0, 1)],),
    "tracking_bonus": (9.0, {"tracking": [(0, 1)], "env_kwargs": {"pay": 1.5}}),
    "steps": (16,),
    "schedule_steps": (100, SCHEDULED),
    "stop_at_return": (-1000, {"eval_episodes": 1, "eval_every": 1}),
    "seed": (2,),
    "precision": ("bf16",),
    "eval_every": (11,),
    "eval_episodes": (3, {"eval_every": 11, "eval_episodes": 1}),
    "log_every": (5,),
    "log_info": (["heat"],),
    "gamma": (0.5,),
    "final_gamma": (0.0,),
    "n_step": (3,),
    "min_n_step": (4, {"n_step": "auto"}),
    "tau": (0.5,),
    "batch_size": (4,),
    "learning_starts": (14,),
    "random_steps": (15,),
    "updates_per_step": (1,),
    "overlap": (True,),
    "normalize_observations": (True,),
    "observation_clip": (0.5, {"normalize_observations": True}),
    "reward_scale": (10.0,),
    "history": (2,),
    "max_length": (1, sees("list") | {"max_length": 4}),
    "symmetry": ([mirror],),
    "objectives": ([RewardModel],),
    **{f"{net}.{name}": change for net in ("actor", "critic") for name, change in _of_a_network(net).items()},
    "actor.deterministic": (True, {"temperature.initial": 0}),
    "actor.distribution": (Kumaraswamy,),
    "actor.squash": (False,),
    "actor.log_std_bounds": ([-5, -3],),
    "actor.log_std_squash": (True,),
    "actor.mean_limit": (0.01,),
    "actor.zero_head": (True,),
    "actor.reduction": ("mean",),
    "actor.target": (True,),
    "actor.target_noise": (0.5, TD3),
    "actor.target_noise_clip": (0.01, TD3 | {"actor.target_noise": 0.5}),
    "actor.average": (0.1,),
    "actor.average_span": (0.5, {"actor.average": 0.1}),
    "actor.smoothness": (5.0,),
    "critic.count": (3,),
    "critic.head": ("quantile",),
    "critic.loss": ("huber",),
    "critic.atoms": (7, QUANTILES),
    "critic.support": ([-9, 9], {"critic.head": "categorical", "critic.atoms": 5}),
    "critic.target_rule": ("mean",),
    "critic.subset": (1, {"critic.target_rule": "subset"}),
    "critic.drop": (1, QUANTILES | {"critic.target_rule": "truncated"}),
    "critic.dropout": (0.5,),
    "critic.discount_heads": (2,),
    "critic.hyperbolic_k": (0.9, {"critic.discount_heads": 3}),
    "temperature.initial": (0.1,),
    "temperature.learn": (False,),
    "temperature.lr": (0.1,),
    "temperature.entropy_ratio": (-5,),
    "temperature.target_entropy": (9,),
    "temperature.in_backup": (False,),
    "replay.capacity": (8,),
    "replay.recency": (3,),
    "replay.priority": (1,),
    "replay.importance": (1, {"replay.priority": 1}),
    "replay.demo_fraction": (0.25, SHOWN),
    "replay.hindsight": (0.8, sees("goal")),
    "replay.hindsight_draws": (8, sees("goal") | {"replay.hindsight": 0.8}),
    "exploration.noise": ([{"kind": "gaussian"}],),
    "exploration.hold": (16,),
    "exploration.warmup_std": (0.1, {"random_steps": 10}),
    "pretraining.updates": (2, PRETRAINED),
    "pretraining.tie": (9, PRETRAINED),
    "pretraining.half_life": (1, PRETRAINED),
    "recurrent.memory": (True,),
    "recurrent.read_history": (True, {"history": 2}),
    "recurrent.cell": ("lstm", MEMORY),
    "recurrent.size": (2, MEMORY),
    "recurrent.layers": (2, MEMORY),
    "recurrent.bidirectional": (True, sees("list") | {"max_length": 4}),
    "recurrent.length": (4, MEMORY),
    "recurrent.burn_in": (0, MEMORY),
    "recurrent.lr": (0.3, MEMORY),
    "images.groups": (["obs"], sees("depth")),
    "images.bounds": ([0, 2], DEPTH),
    "images.channels": ([3], sees("image")),
    "images.features": (2, sees("image")),
    "images.shift": (0, sees("image")),
    "images.size": (8, sees("image")),
    "teacher.group": ("extra", sees("extra")),
    "teacher.start": (1, TAUGHT),
    "teacher.weight": (9, TAUGHT),
    "teacher.final_weight": (9, TAUGHT),
    "teacher.half_life": (1, TAUGHT),
    "teacher.magnification": (2, TAUGHT),
    "base": (steady,),
    "residual_limit": (0.01, {"base": steady}),
    "cost_limit": (0.1,),
    "safe_action": (0.0,),
}
CHANGES = {name: (value, context[0] if context else {}) for name, (value, *context) in _CHANGES.items()}

# These say where and how a run works, and by design leave what it learns alone. Each has tests of its own.
OTHERS = {
    "label": "mine",
    "interface": {"period": 0.1},
    "init_from": "nowhere",
    "device": "cpu",
    "replay.device": "cpu",
    "threads": 1,
    "compile": "auto",
    "parallel": 1,
    "workers": 0,
    "cluster": None,
    "worker_timeout": 9,
    "rank_timeout": 9,
    "checkpoint_every": 7,
    "resume_episodes": False,
    "trackers": [],
    "progress": False,
    "pretraining.given": [0],
    "pretraining.judge_every": 3,
    "control_period": 0.001,
}


def settings(*layers):
    return reduce(merge, layers, BASE)


def behaviour(agent):
    """What a run does from here on: each action that an environment gets, its metrics, and its critics' values."""
    env, Bench.record = Bench(**agent.config.env_kwargs), []
    if agent.config.pretraining.updates < 10 or agent.config.label == "shown":
        agent.add_demonstrations([env.demonstration()])
    if agent.config.pretraining.updates < 10:
        agent.pretrain()
    with agent:
        agent.learn().evaluate(1, seed=0)
        obs = env.reset(seed=0)[0]
        rows = [{name: x for name, x in row.items() if not name.startswith("time/")} for row in agent.history()]
        return Bench.record, rows, torch.as_tensor(agent.value(obs, np.zeros(2))).tolist()
