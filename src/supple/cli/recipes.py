"""`supple recipes`."""

from dataclasses import dataclass

from supple.cli.flags import parse_options
from supple.recipes import DEFAULT, RECIPES


@dataclass
class Options:
    """List the algorithms that `supple train --recipe` takes."""


def run(arguments: list[str]) -> None:
    parse_options(Options, "recipes", arguments)
    for name, recipe in RECIPES.items():
        print(f"{name:15}{recipe.build.__doc__}{' (the default)' * (name == DEFAULT)}")
