"""Matching a checkpoint to an environment's spaces, or to spaces of its own."""

from pathlib import Path
from typing import Literal

import gymnasium
import numpy as np

from supple.config import Config
from supple.config.tree import Tree, merge
from supple.errors import EnvError, SpaceError, warn
from supple.importers.source import Net, Source
from supple.nets.inputs import flat_size
from supple.spaces import Groups, Spaces
from supple.spaces.groups import PRIVILEGED

Role = Literal["actor", "critic"]


def own_spaces(source: Source, asked: Config, path: Path) -> Spaces:
    """For an import with no environment."""
    if source.observation_space is None or source.action_bounds is None:
        raise EnvError(f"The spaces of {path} cannot be read without unpickling. Pass its environment (`env`, --env).")
    low, high = (np.reshape(end, source.action_shape) for end in source.action_bounds)
    if asked.action_bounds is not None or not source.settings["actor"].get("squash", True):
        low, high = np.full_like(low, -np.inf), np.full_like(high, np.inf)
    actions = gymnasium.spaces.Box(low.astype(np.float32), high.astype(np.float32))
    return Spaces(source.observation_space, actions, asked.num_envs or 1)


def fitted_settings(source: Source, asked: Config, spaces: Spaces) -> Tree:
    """The settings that depend on the spaces. Raises where the checkpoint cannot act in them."""
    settings = _action_settings(source, asked, spaces.action_space)
    actor = _groups("actor", source, asked, spaces.observation_space, None)
    critic = _groups("critic", source, asked, spaces.observation_space, actor)
    for role, net, groups in (("actor", source.actor, actor), ("critic", source.critic, critic)):
        _check_inputs(role, net, groups, source)
        settings[f"{role}.observations"] = [group.name for group in groups]
    if source.updates_per_vector_step is not None:
        settings["updates_per_step"] = source.updates_per_vector_step / spaces.num_envs
    if source.capacity_per_env is not None:
        settings["replay.capacity"] = source.capacity_per_env * spaces.num_envs
    if source.learning_starts_per_env is not None:
        settings["learning_starts"] = source.learning_starts_per_env * spaces.num_envs
    return merge({}, settings)


def _groups(role: Role, source: Source, asked: Config, space: gymnasium.Space, actor: Groups | None) -> Groups:
    """The user's choice; else the source's own names; else by our convention on privileged groups."""

    def named(names: tuple[str, ...] | None) -> Groups:
        return Groups.read_by(role, space, Config(**{role: {"observations": names}}))

    own = getattr(source, role).groups
    keys = list(space.spaces) if isinstance(space, gymnasium.spaces.Dict) else []
    if getattr(asked, role).observations is not None:
        return named(getattr(asked, role).observations)
    if own and set(own) <= set(keys):
        return named(own)
    if own and not source.has_privileged_critic:
        raise SpaceError(
            f"The {source.library} {role} reads the groups {list(own)}, but the environment has "
            f"{keys or 'a plain observation'}. Name their counterparts, in that order, in `{role}.observations`."
        )
    privileged = tuple(key for key in keys if key in (*PRIVILEGED, *source.critic.groups))
    if actor is None:
        return named(tuple(key for key in keys if key not in privileged) or None)
    return named(privileged) if privileged and source.has_privileged_critic else actor


def _check_inputs(role: str, net: Net, groups: Groups, source: Source) -> None:
    readable = ("vector",) if source.settings.get("normalize_observations") else ("vector", "discrete")
    for group in groups:
        if group.kind not in readable:
            raise SpaceError(
                f"The {source.library} {role} reads vectors, but the group {group.name!r} is a {group.space}. "
                f"Name the groups that it was trained on in `{role}.observations`."
            )
    sizes = {group.name: flat_size(group) for group in groups}
    if sum(sizes.values()) != net.inputs:
        privileged = " A privileged observation belongs in a group named 'critic'." if role == "critic" else ""
        raise SpaceError(
            f"The {source.library} {role} reads {net.inputs} values, but the environment gives it "
            f"{sum(sizes.values())}, in the groups {sizes}.{privileged if source.has_privileged_critic else ''} "
            f"Use the environment that it was trained in, or name its groups in `{role}.observations`."
        )


def _action_settings(source: Source, asked: Config, space: gymnasium.Space) -> Tree:
    size = int(np.prod(source.action_shape))
    if not isinstance(space, gymnasium.spaces.Box) or space.low.size != size:
        raise SpaceError(
            f"The {source.library} actor gives {size} continuous actions, but the environment takes {space}. "
            "Use the environment that it was trained in."
        )
    if asked.action_bounds is not None or source.action_bounds is None:
        return {}
    (low, high), ends = np.array(source.action_bounds), np.array([space.low.ravel(), space.high.ravel()])
    ranges = f"{low.round(4).tolist()} to {high.round(4).tolist()}, but the environment's space is {space}"
    if source.acts_in_env_bounds:
        # Loosely, because the stored bounds are text of whatever precision NumPy was set to print.
        if not np.allclose(ends, [low, high], rtol=1e-2, atol=1e-2):
            raise SpaceError(
                f"The {source.library} model acts from {ranges}. Add the wrappers that it was trained with, "
                "or set `action_bounds`."
            )
        return {}
    slack = 1e-5 * (high - low)
    if (low + slack < ends[0]).any() or (high - slack > ends[1]).any():
        warn(f"The {source.library} actor acts from {ranges}, so its actions are clipped.")
    return {"action_bounds": source.action_bounds}
