"""The settings of a run on a real plant: what they suggest for the others, and a policy as `base` in storable form."""

import hashlib
import json
from typing import Any

from supple.config import Config
from supple.config.controllers import PI, FrozenPolicy, is_own_code
from supple.config.tree import Tree, from_stored
from supple.errors import CodeError, SettingError
from supple.features.limits import EXPLORE_GENTLY
from supple.policy import Policy, load_policy
from supple.recipes import DEFAULT, RETUNED
from supple.system.machine import MOST_THREADS
from supple.system.paths import user_path
from supple.system.quota import cores

# A loop settles in tens of steps, and its plant is slow beside an update.
_FOR_A_LOOP = {"gamma": 0.95, "final_gamma": None, "updates_per_step": 1, "learning_starts": 500}
UPDATES_A_SECOND, MOST_UPDATES_A_STEP = 200, 4
# Noise that crosses a limit makes the policy keep its distance. This much lets one entry's deviation fall under 0.01.
MOST_ENTROPY_UNDER_A_LIMIT = -3.75


def suggested(asked: Config, recipe: str) -> Tree:
    """They lie between the recipe's settings and the user's."""
    settings = _for_one_plant(asked)
    if asked.base is not None:
        # Whatever the recipe, the correction starts at 0, with a standard deviation of 0.14 of its limit.
        actor = {"zero_head": True, "log_std_bounds": (-5, 1), "log_std_squash": True}
        settings |= {"random_steps": 0, "actor": actor, "symmetry": ()}
    if recipe == DEFAULT and is_gentle(dict(asked)):
        settings |= {"exploration.noise": ()}
    if isinstance(asked.base, PI):
        settings |= {"tracking": asked.base.pairs} | (_FOR_A_LOOP if recipe == DEFAULT else {})
    return settings


def refined(usual: Config, asked: Config, recipe: str, amounts: int) -> Tree:
    """Changes to the recipe's `usual` values. `amounts` is the number of continuous actions."""
    settings: Tree = {}
    if recipe in RETUNED and asked.control_period is not None:  # or the learner would mostly wait for the plant
        updates = min(UPDATES_A_SECOND * asked.control_period, MOST_UPDATES_A_STEP)
        settings["updates_per_step"] = max(usual.updates_per_step, updates)
    if recipe in RETUNED and asked.cost_limit is not None and amounts:
        ratio = -MOST_ENTROPY_UNDER_A_LIMIT / amounts
        settings["temperature.entropy_ratio"] = max(usual.temperature.entropy_ratio or 1, ratio)
    return settings


def _for_one_plant(config: Config) -> Tree:
    settings: Tree = {}
    if config.control_period is not None or config.safe_action is not None:
        settings |= {"num_envs": 1, "parallel": 1, "overlap": False, "resume_episodes": False}
    if config.control_period is not None:
        settings["eval_every"] = 0
    if config.control_period is not None and config.threads == "auto":
        settings["threads"] = min(max(cores() - 1, 1), MOST_THREADS)  # one is left to the actor
    return settings


def after_moving(before: Config, now: Config, asked: Tree) -> Tree:
    """For a stored run that gains a setting for hardware: what a new run would have, in place of a simulator's."""
    had = _for_one_plant(before)
    gained = {name: value for name, value in _for_one_plant(now).items() if name not in had and name not in asked}
    return gained | dict.fromkeys(too_rough(dict(before), dict(now)))


def is_gentle(settings: Tree) -> bool:
    """Under `cost_limit`, episodes that push would break it whatever the actor does, and wind up the multiplier."""
    return any(settings[name] is not None for name in (*EXPLORE_GENTLY, "cost_limit"))


def too_rough(before: Tree, now: Tree) -> list[str]:
    """The settings that a simulated run leaves behind where it moves to hardware: the default's searching noise."""
    if before["recipe"] != DEFAULT or is_gentle(before) or not is_gentle(now):
        return []
    old, new = (Config(exploration=own["exploration"]).exploration.noise for own in (before, now))
    return ["exploration.noise"] if old == new and any(noise.fade for noise in old) else []


def with_base_frozen(asked: Tree) -> Tree:
    """A policy, an agent or a path as `base` becomes a copy that the run's files hold."""
    base = Config(base=asked.get("base")).base
    if isinstance(base, str) and (":" not in base or user_path(base).exists()):
        base = load_policy(base)
    policy = getattr(base, "policy", base)
    return asked | {"base": _frozen(policy)} if isinstance(policy, Policy) else asked


def refuse_a_base_without_weights(new: Config) -> None:
    """A settings file only describes a policy, so the plant would be driven by random weights."""
    if isinstance(new.base, FrozenPolicy) and new.base.weights is None and not new.init_from:
        raise SettingError(
            "These settings describe a policy as `base`, and only the run that they come from holds its weights. "
            "Pass that policy or its path as `base` again, or go on from that run with `Agent.load`."
        )


def _frozen(policy: Policy) -> FrozenPolicy:
    content: dict[str, Any] = policy.described()
    try:
        has_own_code = is_own_code(from_stored(content["settings"], {}, trust_code=False).base) or content["replaced"]
    except CodeError:
        has_own_code = True
    if has_own_code:
        raise SettingError(
            "The policy in `base` runs code of your own, so this run's files cannot hold it. Pass its `predict` "
            "method as `base` instead."
        )
    weights = {name: x.detach().to("cpu", copy=True) for name, x in policy.actor.state_dict().items()}
    checksum = hashlib.sha256(b"".join(x.numpy().tobytes() for x in weights.values())).hexdigest()[:16]
    settings = {name: value for name, value in content["settings"].items() if name not in ("label", "seed")}
    return FrozenPolicy(f"sha256 {checksum}", json.dumps({"settings": settings, "spaces": content["spaces"]}), weights)
