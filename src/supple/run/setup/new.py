"""The setup of a new run: its recipe, then what the task states, then what the user asks for."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from gymnasium.spaces import Box

from supple.config import Config
from supple.config.tree import Tree, merge, override
from supple.envs.described import by_id, description_of
from supple.errors import EnvError, SettingError
from supple.plant.env import Plant
from supple.recipes import DEFAULT, Task, find_recipe
from supple.run import hardware
from supple.run.setup import wide_start
from supple.run.setup.asked import OF_GROUPS
from supple.run.setup.opening import Setup, adapt_or_refuse, envs_each, finish, open_envs, without_impossible_workers
from supple.spaces import ActionMap, Groups, Spaces
from supple.store.folder import weights_at
from supple.system import storage
from supple.system.distributed import Ranks
from supple.system.paths import user_path
from supple.system.terminal import Forgiving


def new_setup(env: Any, asked: Tree, eval_env: Any, ranks: Ranks, fit: Callable[[Spaces], Tree] | None = None) -> Setup:
    """`fit` gives further settings once the spaces are known. They lie between the recipe's and those asked for."""
    adapts = "env" in asked
    env, asked = by_id(env, asked)
    asked = hardware.with_base_frozen(asked)
    early = Config(**asked)  # A mistake in the settings shows before any environment is made.
    hardware.refuse_a_base_without_weights(early)
    name = asked.get("recipe", DEFAULT)
    recipe = find_recipe(name)
    env = early.env if env is None else env
    if env is None:
        raise EnvError("No environment was given. Pass one, such as 'Hopper-v5', or set `env` in the settings file.")
    early, asked = without_impossible_workers(env, early, asked, adapts=adapts)
    if isinstance(env, Spaces) and early.safe_action is not None:
        raise SettingError(
            "With `supple.Spaces` there is no environment to send `safe_action` to. Pass the one that your loop steps, "
            "or send it yourself in a callback's `on_end`."
        )
    if early.init_from:  # a recipe may have changed these since the weights were trained
        with storage.reading(source := user_path(early.init_from)):
            trained = weights_at(source)[1]["settings"]
            read_as = Config(images=trained.get("images", {})).images.model_dump(include={"size", "channels", "shift"})
            asked = merge({"observation_clip": trained.get("observation_clip"), "images": read_as}, asked)
    stated = merge(_stated_by_the_task(env, early, name, ranks), hardware.suggested(early, name))
    envs, spaces, is_shipped, wrapping = open_envs(env, early, stated.pop("num_envs", recipe.copies))
    try:
        fit = _within_the_log if isinstance(getattr(env, "unwrapped", env), Plant) else fit
        if fit is not None:
            asked = merge(fit(spaces), asked)
            early = Config(**asked)
        if early.num_envs not in (None, each := envs_each(early, spaces)):
            adapt_or_refuse(
                adapts,
                f"`num_envs` is {early.num_envs}, but the environment that was given has {each}.",
                "Leave `num_envs` out, or pass a function that makes one environment.",
            )
        actions = ActionMap(spaces.action_space, early.action_bounds)
        images = [group for group in Groups.stored(spaces.observation_space, early) if group.kind == "image"]
        has_cameras = {group.is_camera for group in images} == {True} and not (
            early.actor.encoder or early.critic.encoder
        )
        moving = actions.half_range[actions.half_range > 0] if actions.continuous else torch.ones(1)
        half_range = float(moving.log().mean()) if len(moving) else 0.0
        task = Task(
            spaces.num_envs * ranks.size,
            not actions.continuous,
            bool(images),
            half_range,
            actions.masks.size > 0,
            has_cameras,
            actions.continuous,
        )
        by_hand = {"final_gamma": None} if "gamma" in asked else {}  # a discount that the user gives stays as it is
        usual = override(recipe.build(task), stated | {"recipe": name})
        usual = override(usual, hardware.refined(usual, early, name, actions.continuous))
        usual = override(usual, wide_start.narrowed(dict(usual), dict(early)))
        config = override(usual, by_hand | asked)
        return finish(config, env, envs, spaces, is_shipped, eval_env, ranks, adapts=adapts, wrapping=wrapping)
    except BaseException:
        if envs is not None:
            envs.close()
        raise


def _stated_by_the_task(env: Any, config: Config, recipe: str, ranks: Ranks) -> Tree:
    """Settings that lie between the recipe's and the user's."""
    if (described := description_of(env, config.env_kwargs)) is None:
        return {}
    stated = described.defaults(recipe)
    if described.report and config.progress is not False and ranks.is_first:
        print(described.report, file=Forgiving(sys.stderr), flush=True)
    # Its mirror and its teacher are of its own groups, and the user's wrappers or choice of groups may change those.
    unfit = [*OF_GROUPS] if config.wrappers or config.actor.observations or config.critic.observations else []
    unfit += ["symmetry"] if config.action_bounds or config.max_action_change or config.tracking or config.base else []
    return {name: value for name, value in stated.items() if name not in unfit}


def _within_the_log(spaces: Spaces) -> Tree:
    """A model's bounds are its log's. As a setting, they let the run go on in the plant, which may allow more."""
    own = spaces.action_space
    return {"action_bounds": (own.low, own.high)} if isinstance(own, Box) and (own.low < own.high).all() else {}
