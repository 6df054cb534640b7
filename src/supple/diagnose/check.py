"""`supple.check`."""

import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch

from supple.config import Config
from supple.config.tree import merge, override
from supple.diagnose.findings import Finding, finding, gravest_first
from supple.diagnose.probe import Probe, gymnasiums_complaint, too_wide
from supple.envs.adapter import Adapter
from supple.envs.copies import Copies
from supple.envs.sources import open_env
from supple.errors import EnvError, SettingError, SpaceError
from supple.machine import using_threads
from supple.spaces import Groups
from supple.spaces.actions import UnboundedError
from supple.terminal import Forgiving

SECONDS = 8.0


def check(env: Any, *, seconds: float = SECONDS, **settings: Any) -> list[Finding]:
    """Takes random actions in one copy of `env`, for about `seconds` at most, and says what would hinder learning.

    `env` is anything that `Agent` takes, and `settings` are those that make it, such as `env_kwargs`, `wrappers` and
    `action_bounds`. The gravest finding comes first.
    """
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise SettingError(f"`seconds` should be a number above 0, not {seconds!r}.")
    config = override(Config(**merge({}, settings)), {"resume_episodes": False})
    said = f"supple will take random actions in this environment, over their whole range, for up to {seconds:g} s."
    print(said, file=Forgiving(sys.stderr), flush=True)
    with closing(open_env(env, config, 1).adapter) as envs, using_threads(1), torch.no_grad():
        return gravest_first(_findings(envs, config, seconds))


def _findings(envs: Adapter, config: Config, seconds: float) -> Iterator[Finding]:
    may_take_any = config.action_bounds is None
    try:
        envs.bind(Groups.stored(envs.spaces.observation_space, config), config)
        probe = Probe(envs, config, seconds)
        yield from probe.findings()
        may_take_any &= not probe.has_masks
    except UnboundedError as error:  # no guess at the bounds is safe on hardware
        yield Finding("bounds_too_wide", "error", too_wide(f"{error} No action was taken.").message)
        return
    except (EnvError, SpaceError) as error:
        yield finding("cannot_train", "error", str(error), "The other tests wait until that is mended.")
    if isinstance(envs, Copies) and may_take_any:  # it draws from the whole action space
        yield from gymnasiums_complaint(envs.env)
