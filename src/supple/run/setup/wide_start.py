"""Where a recipe's wide start does not apply: on hardware, under a limit, and with an α that would never fall."""

import math

from supple.config import Config, Temperature
from supple.config.tree import Tree
from supple.recipes import NARROW_START, RETUNED, WIDE_START
from supple.run import hardware


def narrowed(usual: Tree, now: Tree) -> Tree:
    """Changes to the `usual` settings, which are a recipe's or an earlier run's, for a run with those of `now`.

    An earlier run that started wide against the rule was told to, and that stands.
    """
    starts_wide = usual["recipe"] in RETUNED and _temperature(usual).initial == WIDE_START["initial"]
    return {"temperature": NARROW_START} if starts_wide and _rules_it_out(now) and not _rules_it_out(usual) else {}


def cut_short(before: Config, now: Config, log_alpha: float) -> Tree:
    """For a stored run that moves to hardware. It keeps its α, unless that is still above the narrow start's."""
    is_high = log_alpha > math.log(NARROW_START["initial"]) and now.temperature.initial == before.temperature.initial
    is_due = is_high and hardware.is_gentle(dict(now)) and narrowed(dict(before), dict(now))
    return {"temperature.initial": NARROW_START["initial"]} if is_due else {}


def _rules_it_out(settings: Tree) -> bool:
    return not _temperature(settings).learn or hardware.is_gentle(settings)


def _temperature(settings: Tree) -> Temperature:
    """The others are not checked, since a file's may only be valid with the overrides."""
    return Config(temperature=settings["temperature"]).temperature
