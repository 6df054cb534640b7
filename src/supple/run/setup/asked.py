"""The settings that the user asks for: a recipe, a file or a `Config`, and overrides."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from supple.config import Config, Fact, settings_that
from supple.config.tree import Tree, as_tree, merge
from supple.config.usage import names_every_setting
from supple.config.yaml_file import read_settings
from supple.envs.sources import is_shipped_id
from supple.errors import SettingError
from supple.run import hardware
from supple.run.setup import wide_start
from supple.system.user_code import import_path

OF_GROUPS = ("symmetry", "teacher")  # settings that a task may state, and that name its observation groups


def asked_settings(env: Any, recipe: Any, overrides: Mapping[str, Any]) -> Tree:
    if isinstance(recipe, Config):
        base = as_tree(recipe, only_set=True) | {"recipe": recipe.recipe}
    elif isinstance(recipe, PathLike) or (isinstance(recipe, str) and _names_a_file(recipe)):
        base = read_settings(Path(recipe))
    elif isinstance(recipe, str | None):
        base = {} if recipe is None else {"recipe": recipe}
    else:
        raise SettingError(f"The recipe should be a name, a YAML file's path or a `supple.Config`, not {recipe!r:.80}.")
    if names_every_setting(base):
        # Settings that came after that run get the values that mean "as before", and not those of today's recipe.
        base = merge(as_tree(Config()), base)
        base = merge(base, dict.fromkeys(_outdated(base, merge(base, overrides), env)))
        base = merge(base, wide_start.narrowed(base, merge(base, overrides)))
        if base["interface"] and (_is_other(base, env) or "env_kwargs" in overrides):  # a robot states them anew
            base = {name: value for name, value in base.items() if name not in {"interface", "log_info", *OF_GROUPS}}
    return merge(base, overrides)


def _names_a_file(text: str) -> bool:
    return Path(text).suffix.lower() in (".yaml", ".yml") or len(Path(text).parts) > 1


def _is_other(base: Tree, env: Any) -> bool:
    return base["env"] is not None and env is not None and import_path(env) != import_path(base["env"])


def _outdated(base: Tree, changed: Tree, env: Any) -> list[str]:
    """The settings that were derived from something which has now changed."""
    names = hardware.too_rough(base, changed)
    if _is_other(base, env):
        names += [] if is_shipped_id(env) else [*settings_that(Fact.SUITS_ONE_ENV), "eval_every"]
    for derived, source in (("schedule_steps", "steps"), ("random_steps", "learning_starts")):
        names += [derived] if base[derived] == base[source] != changed[source] else []
    if base["final_gamma"] == "auto" and base["gamma"] != changed["gamma"]:
        names += ["final_gamma"]
    if isinstance(changed["critic"], dict) and base["critic"]["head"] != changed["critic"]["head"]:
        names += ["critic.atoms", "critic.support"]
    return names
