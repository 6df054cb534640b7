"""`supple export`."""

import math
from dataclasses import dataclass
from pathlib import Path

import tyro

from supple.cli.flags import parse_options
from supple.errors import SettingError
from supple.export import SUFFIXES


@dataclass
class Options:
    """Write a policy as ONNX, as C or for torch.export, after checking it against `predict`."""

    run: tyro.conf.Positional[Path]
    """A run folder, or a policy file."""
    out: Path
    """The file to write: .onnx, .c (with its .h) or .pt2."""
    best: bool = False
    """Export the run's best policy, in place of its latest."""
    metadata: tuple[str, ...] = ()
    """Words of the form KEY=VALUE, to store in the file."""
    trust_code: bool = False
    """Import the code that the run's settings name."""


def run(arguments: list[str]) -> None:
    options = parse_options(Options, "export", arguments)
    if options.out.suffix.lower() not in SUFFIXES:  # a slip must not write over the policy itself
        raise SettingError(f"--out should end in .onnx, .c or .pt2, but is {options.out}.")
    if wrong := [word for word in options.metadata if "=" not in word]:
        raise SettingError(f"--metadata takes words of the form KEY=VALUE, not {wrong[0]!r}.")

    from supple.policy import load_policy

    policy = load_policy(options.run, best=options.best, trust_code=options.trust_code)
    gap = policy.export(options.out, metadata=dict(word.split("=", 1) for word in options.metadata))
    header = f" and {options.out.with_suffix('.h')}" * (options.out.suffix.lower() == ".c")
    checked = f" It differs from `predict` by {gap:.1g} of the action's range at most." * (not math.isnan(gap))
    print(f"Wrote {options.out}{header}.{checked}")
