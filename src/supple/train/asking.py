"""What the user asked for, as one tree: the second argument of `Agent` under its keywords."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from supple.config import Config
from supple.config.tree import Tree, as_tree, merge
from supple.config.yaml_file import read_settings
from supple.envs.sources import is_shipped_id
from supple.errors import SettingError
from supple.user_code import import_path


def asked_settings(env: Any, recipe: Any, overrides: Mapping[str, Any]) -> Tree:
    if isinstance(recipe, Config):
        base = as_tree(recipe, only_set=True) | {"recipe": recipe.recipe}
    elif isinstance(recipe, PathLike) or (isinstance(recipe, str) and _names_a_file(recipe)):
        base = read_settings(Path(recipe))
    elif isinstance(recipe, str | None):
        base = {} if recipe is None else {"recipe": recipe}
    else:
        raise SettingError(f"The recipe should be a name, a YAML file's path or a `supple.Config`, not {recipe!r:.80}.")
    if base.keys() == Config.model_fields.keys():  # a run's, in which every setting has been decided
        base = merge(base, dict.fromkeys(_outdated(base, merge(base, overrides), env)))
    return merge(base, overrides)


def _names_a_file(text: str) -> bool:
    return Path(text).suffix.lower() in (".yaml", ".yml") or len(Path(text).parts) > 1


def _outdated(base: Tree, changed: Tree, env: Any) -> list[str]:
    """The settings that were derived from something which has now changed."""
    names = []
    if base["env"] is not None and env is not None and import_path(env) != import_path(base["env"]):
        names += [] if is_shipped_id(env) else ["num_envs", "eval_every", "resume_episodes"]
    for derived, source in (("schedule_steps", "steps"), ("random_steps", "learning_starts")):
        names += [derived] if base[derived] == base[source] != changed[source] else []
    if isinstance(changed["critic"], dict) and base["critic"]["head"] != changed["critic"]["head"]:
        names += ["critic.atoms", "critic.support"]
    return names
