"""The algorithms, as configurations: each is a function from the environment's description to a `Config`.

`Config`'s own defaults are classic SAC, so a recipe lists only where it departs from that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from supple.config import Config
from supple.errors import SettingError, suggest

DEFAULT = "sprint"
RETUNED = (DEFAULT, "frugal")  # the other recipes keep their published settings
# Entropy at the start. With the second, the actor stays wide for about 1,500 more updates.
NARROW_START, WIDE_START = {"initial": 0.01, "in_backup": True}, {"initial": 0.1, "in_backup": False}
_SMALL_IMAGES = {"size": 16, "channels": (16, 32), "shift": 1}  # after Squint (2026)
_LONG_AVERAGE = {"average": 0.0005, "average_span": 0.05}  # the actor itself keeps wandering, and now and then falls


class Task(NamedTuple):
    """All that a recipe may know about an environment."""

    num_envs: int
    discrete: bool
    has_images: bool
    mean_log_half_range: float  # of the actions, in the environment's units
    has_choices: bool = False  # whether any part of the action is discrete
    has_cameras: bool = False  # whether all its images are large, and are read by the built-in encoder
    amounts: int = 0  # continuous entries of the action


def sprint(task: Task) -> Config:
    """The least wall-clock time to a good policy."""
    network = {"norm": "rms", "muon": True, "lr": 1.5e-3, "schedule": "inverse_time", "betas": (0.9, 0.99)}
    return Config(
        n_step="auto",
        final_gamma="auto",
        tau=0.02,
        batch_size=128,
        updates_per_step=0.25,
        overlap=task.num_envs > 1,  # one environment may be a robot, whose actions should not wait
        eval_episodes=5,
        **_intervals(task),
        learning_starts=min(4000, 1000 * task.num_envs),
        normalize_observations=True,
        observation_clip=5,
        reward_scale="auto",
        actor={
            **network,
            "hidden": (64, 64),
            "delay": 2,
            "zero_head": True,
            "log_std_bounds": (-5, 1),
            "log_std_squash": True,
            **_LONG_AVERAGE,
            "reduction": "auto",
        },
        critic={**network, "hidden": (128, 128), "target_rule": "auto"},
        temperature=_temperature(task, _start(task)),
        replay={"recency": 1, "capacity": 100_000 if task.has_images else 1_000_000},
        images=_SMALL_IMAGES if task.has_cameras else {},
        exploration={"warmup_std": 0.5, "noise": _searching(task), "hold": _hold(task)},
    )


def _temperature(task: Task, start: dict[str, Any]) -> dict[str, Any]:
    return start | {"lr": 1.5e-3, "entropy_ratio": None if task.discrete else 0.75}


def _start(task: Task) -> dict[str, Any]:
    """Several joints would settle on the first way to move that pays, so their actor is kept wide for longer.

    In the backup, that much entropy would pay a robot for standing still. One actuator would only learn later.
    """
    return WIDE_START if task.amounts > 1 else NARROW_START


def _searching(task: Task) -> list[dict[str, Any]]:
    """A third of the episodes push one way for tens of steps, for as long as the rewards say little."""
    if task.has_choices:
        return []
    pushing = {"kind": "ou", "sigma": 0.6, "theta": 0.05, "dt": 1, "weight": 0.5, "fade": 625 * max(task.num_envs, 16)}
    return [pushing, {"kind": "none"}]


def _hold(task: Task) -> int:
    """Choices that are drawn anew at each step cancel out, and no noise can be added to them."""
    return 64 if task.discrete else 1


def frugal(task: Task) -> Config:
    """The best return for a number of steps, for slow simulators and hardware."""
    network = {"muon": True, "lr": 1e-3, "betas": (0.9, 0.99)}
    return Config(
        n_step="auto",
        min_n_step=2,
        final_gamma="auto",
        tau=0.01,
        batch_size=128,
        learning_starts=2000,
        normalize_observations=True,
        observation_clip=5,
        reward_scale="auto",
        actor={
            **network,
            "hidden": (128, 128),
            "norm": "rms",
            "delay": 2,
            "zero_head": True,
            "log_std_bounds": (-5, 1),
            "log_std_squash": True,
            **_LONG_AVERAGE,
        },
        critic={**network, "hidden": (128, 128, 128), "norm": "batch"},
        temperature=_temperature(task, _start(task) | {"in_backup": True}),
        replay={"recency": 1, "capacity": 100_000 if task.has_images else 1_000_000},
        images=_SMALL_IMAGES if task.has_cameras else {},
        exploration={"warmup_std": 0.5, "hold": _hold(task)},
    )


def sac(task: Task) -> Config:
    """Soft Actor-Critic with its usual settings, for continuous or discrete actions."""
    return Config()


def fast_sac(task: Task) -> Config:
    """FastSAC, as in UniLab and holosoma: large batches and a categorical critic, for batched simulators."""
    network = {"activation": "silu", "norm": "layer", "optimizer": "AdamW", "betas": (0.9, 0.95), "weight_decay": 1e-3}
    # Entropy 0 in the environment's units. Actions within ±0.5 cannot have that much, and α would grow for ever.
    entropy_ratio = None if task.discrete else max(task.mean_log_half_range, -0.5)
    return Config(
        gamma=0.97,
        tau=0.125,
        batch_size=8192,
        updates_per_step=8 / task.num_envs,
        learning_starts=10 * task.num_envs,
        random_steps=0,
        normalize_observations=True,
        precision="auto",
        **_intervals(task),
        actor={
            **network,
            "hidden": (512, 256, 128),
            "delay": 4,
            "zero_head": True,
            "log_std_bounds": (-5, 0),
            "log_std_squash": True,
            "reduction": "mean",
        },
        critic={
            **network,
            "hidden": (768, 384, 192),
            "head": "categorical",
            "support": (-20, 20),
            "target_rule": "own",
        },
        temperature={"initial": 0.001, "entropy_ratio": entropy_ratio},
        replay={"capacity": max(1024 * task.num_envs, 100_000)},
    )


def td3(task: Task) -> Config:
    """Twin delayed DDPG: a deterministic actor, two critics, and a smoothed target action."""
    actor = {"deterministic": True, "target": True, "target_noise": 0.2, "reduction": "first"}
    return Config(
        actor={**actor, "delay": 2, "target_period": 2},
        critic={"target_period": 2},
        temperature={"initial": 0},
        exploration={"noise": [{"kind": "gaussian"}]},
    )


def ddpg(task: Task) -> Config:
    """Deep deterministic policy gradient: a deterministic actor and one critic."""
    return Config(
        actor={"deterministic": True, "target": True},
        critic={"count": 1},
        temperature={"initial": 0},
        exploration={"noise": [{"kind": "gaussian"}]},
    )


def tqc(task: Task) -> Config:
    """Truncated quantile critics: SAC whose target drops the most optimistic quantiles."""
    return Config(actor={"reduction": "mean"}, critic={"head": "quantile", "target_rule": "truncated"})


def redq(task: Task) -> Config:
    """Randomised ensembled double Q-learning: 10 critics and 20 updates a step."""
    return Config(
        updates_per_step=20, actor={"reduction": "mean", "delay": 20}, critic={"count": 10, "target_rule": "subset"}
    )


def droq(task: Task) -> Config:
    """Dropout Q-functions: 20 updates a step on two critics with dropout and LayerNorm."""
    return Config(
        updates_per_step=20, actor={"reduction": "mean", "delay": 20}, critic={"dropout": 0.01, "norm": "layer"}
    )


def recurrent_sac(task: Task) -> Config:
    """SAC with memory across steps, for tasks whose observation does not show the whole state."""
    network = {"norm": "rms", "lr": 1.5e-3, "betas": (0.9, 0.99)}
    return Config(
        n_step=3,
        tau=0.02,
        batch_size=512,
        updates_per_step=0.1,
        learning_starts=2000,
        normalize_observations=True,
        reward_scale="auto",
        actor={**network, "hidden": (64, 64), "zero_head": True, "log_std_bounds": (-5, 1), "log_std_squash": True},
        critic={**network, "hidden": (128, 128)},
        temperature={"initial": 0.01, "lr": 1.5e-3},
        replay={"capacity": 100_000 if task.has_images else 1_000_000},
        recurrent={"memory": True, "length": 16, "burn_in": 16, "lr": 1e-3},
    )


def _intervals(task: Task) -> dict[str, int]:
    """With thousands of environments the usual intervals would pass at every vector step, and stall a GPU."""
    return {"log_every": max(1000, 25 * task.num_envs), "checkpoint_every": max(50_000, 1000 * task.num_envs)}


class Recipe(NamedTuple):
    build: Callable[[Task], Config]
    copies: int = 1  # of an environment that costs nothing to copy


RECIPES = {
    "sprint": Recipe(sprint, copies=16),
    "frugal": Recipe(frugal),
    "sac": Recipe(sac),
    "fast_sac": Recipe(fast_sac, copies=128),
    "td3": Recipe(td3),
    "ddpg": Recipe(ddpg),
    "tqc": Recipe(tqc),
    "redq": Recipe(redq),
    "droq": Recipe(droq),
    "recurrent_sac": Recipe(recurrent_sac, copies=8),
}


def find_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise SettingError(
            f"There is no recipe {name!r}.{suggest(name, RECIPES)} The recipes are {', '.join(RECIPES)}."
        )
    return RECIPES[name]
