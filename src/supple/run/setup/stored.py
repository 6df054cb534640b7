"""The setup of a run that goes on from a checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from gymnasium.spaces import Box

from supple import __version__
from supple.config import Config, Fact, settings_that
from supple.config.tree import Tree, from_stored, override
from supple.envs.described import by_id, description_of
from supple.envs.sources import is_instance, is_shipped_id
from supple.envs.statistics import RunningStatisticsError
from supple.envs.wrappers import Wrapping
from supple.errors import FileError, SettingError, warn
from supple.run import hardware
from supple.run.setup import wide_start
from supple.run.setup.opening import Setup, finish, open_envs, without_impossible_workers
from supple.spaces import Spaces
from supple.spaces.matching import check_same_meaning, check_same_spaces
from supple.store.checkpoints import Checkpoint
from supple.store.edits import with_edits
from supple.system import storage
from supple.system.distributed import Ranks
from supple.system.machine import Machine
from supple.system.user_code import import_path, is_importable


def stored_setup(
    checkpoint: Checkpoint, env: Any, asked: Tree, eval_env: Any, ranks: Ranks, trust_code: bool, file: Path | None
) -> Setup:
    """`file` is the settings file of a run that goes on in its own folder."""
    before, stored_spaces, machine = _read_header(checkpoint)
    given, asked = by_id(env, asked)
    asked = hardware.with_base_frozen(asked)
    stored = dict(checkpoint.header["settings"])
    if file is not None:
        edits = asked if given is None else asked | {"env": given}
        stored = with_edits(file, before, checkpoint.header["machine"], edits)
    given = asked.get("env") if given is None else given
    decided = settings_that(Fact.IS_DECIDED_ONCE)
    asked = {name: value for name, value in asked.items() if value is not None or name not in decided}
    is_other = given is not None and before.env != (None if is_instance(given) else import_path(given))

    config = _as_asked(before, stored, asked, given, trust_code)
    with storage.reading(checkpoint.path):
        log_alpha = float(checkpoint.parts["weights"]["temperature.log_alpha"])
    config = override(config, wide_start.cut_short(before, config, log_alpha))
    check_same_meaning(stored_spaces, before, config)
    env = config.env if given is None else given
    config = _fitted_to(env, config, asked, is_other)

    # Workers whose spaces are known start only when they are needed.
    known = None if is_other else replace(stored_spaces, num_envs=(config.num_envs or 1) * max(config.workers, 1))
    has_same_wrappers = list(map(import_path, config.wrappers)) == list(before.wrappers)
    with storage.reading(checkpoint.path):
        trained = Wrapping.from_stored(checkpoint.header.get("wrapping")) if has_same_wrappers else None
    envs, spaces, is_shipped, wrapping = None, known if config.workers and known else stored_spaces, False, None
    try:
        if env is not None:
            trusts = trust_code or "cluster" in asked
            envs, spaces, is_shipped, wrapping = open_envs(env, config, 1, known, trained, trusts_cluster=trusts)
    except RunningStatisticsError as error:
        if given is not None or not has_same_wrappers or file is not None:
            raise
        warn(f"{error} The run is opened without its environment, so it can act, but not go on learning.")
        env = None
    try:
        if before.env is None and config.action_bounds is None and not checkpoint.header["counters"]["steps"]:
            config = override(config, {"action_bounds": _logged_bounds(stored_spaces, spaces)})
        check_same_spaces(stored_spaces, spaces, config, "The environment", actor_only=False)
        if eval_env is not None and config.eval_every in (0, "auto") and "eval_every" not in asked:
            config = override(config, {"eval_every": None})
        # A run that had `eval_env` never asked for a copy of its own environment.
        may_copy = is_shipped or "eval_every" in asked or (bool(checkpoint.header.get("may_copy")) and not is_other)
        return finish(
            config,
            env,
            envs,
            spaces,
            is_shipped,
            eval_env,
            ranks,
            adapts=True,
            wrapping=wrapping or trained,
            may_copy=may_copy,
            stored=(machine, before),
        )
    except BaseException:
        if envs is not None:
            envs.close()
        raise


def _as_asked(before: Config, stored: Tree, asked: Tree, given: Any, trust_code: bool) -> Config:
    """The stored settings with the user's changes, and with what follows from those. `given` is the user's `env`."""
    if (recipe := asked.get("recipe", stored["recipe"])) != before.recipe:
        raise SettingError(
            f"The run uses the recipe {before.recipe}, and cannot go on as {recipe}. "
            "To start another run from its weights, use `init_from`."
        )
    if given is not None or not is_importable(str(before.env)):
        stored = stored | {"env": None}
    config = from_stored(stored, asked | ({} if given is None else {"env": None}), trust_code=trust_code)
    if config.gamma != before.gamma and before.final_gamma == config.final_gamma == "auto":
        config = override(config, {"final_gamma": asked.get("final_gamma")})
    return override(config, hardware.after_moving(before, config, asked))


def _fitted_to(env: Any, config: Config, asked: Tree, is_other: bool) -> Config:
    """Without what held only for the environment that the run was stored with."""
    changes: Tree = {}
    if is_other and not is_shipped_id(env):
        changes |= {name: None for name in settings_that(Fact.SUITS_ONE_ENV) if name not in asked}
    if described := description_of(env, config.env_kwargs):  # its gains may have changed
        changes["interface"] = described.defaults(config.recipe)["interface"]
    if not config.workers and "cluster" not in asked:
        changes["cluster"] = None
    config = override(config, changes)
    return config if env is None else without_impossible_workers(env, config, asked, adapts="workers" not in asked)[0]


def _read_header(checkpoint: Checkpoint) -> tuple[Config, Spaces, Machine]:
    header = checkpoint.header
    with storage.reading(checkpoint.path):
        try:
            config = Config(**header["settings"])
        except SettingError as error:
            raise FileError(
                f"{checkpoint.path} was written by supple {header['supple']!s:.20}, and supple {__version__} cannot "
                f"use its settings. If that is newer, upgrade. {error}"
            ) from None
        spaces, machine = Spaces.from_stored(header["spaces"]), Machine(**header["machine"])
        torch.device(machine.device)
        Config(threads=machine.threads, steps=machine.compile_from)
        # Against a tensor's real size, before that many environments are made.
        count = (config.num_envs or 0) * max(config.workers, 1)
        if not count == spaces.num_envs == len(checkpoint.parts["state"]["episodes"]["returns"]):
            raise FileError(f"{checkpoint.path} is damaged: its numbers of environments differ. Use another copy.")
    return config, spaces, machine


def _logged_bounds(logged: Spaces, plant: Spaces) -> tuple[Any, Any] | None:
    """A run that knows only a log goes on within that log's actions, in a plant that allows more."""
    inner, outer = logged.action_space, plant.action_space
    if not isinstance(inner, Box) or not isinstance(outer, Box) or inner.shape != outer.shape or inner == outer:
        return None
    return (inner.low, inner.high) if (outer.low <= inner.low).all() and (inner.high <= outer.high).all() else None
