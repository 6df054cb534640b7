"""From `nn.Sequential` networks and `torch.optim` states to supple's stacked layers and steppers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from supple.config.tree import Tree
from supple.errors import FileError
from supple.importers.files import SUPPORTED
from supple.importers.source import Moments, Tensors


@dataclass
class Layout:
    """For each of our layers, the source's layers that it is made of.

    Those are one for each critic where `stacked`. Otherwise their outputs lie side by side, as the mean and log σ do.
    """

    layers: dict[str, list[str]]
    stacked: bool

    @staticmethod
    def of_actor(state: Mapping[str, Tensor], trunk: str, heads: Sequence[str]) -> "Layout":
        layers = {ours: [f"{trunk}.{index}"] for ours, index in _body(state, trunk, _indices(state, trunk)).items()}
        return Layout(layers | {"head": list(heads)}, stacked=False)

    @staticmethod
    def of_sequential(state: Mapping[str, Tensor], name: str) -> "Layout":
        """An actor whose head is its last layer."""
        *hidden, last = _indices(state, name) or [0]
        places = _body(state, name, hidden) | {"head": last}
        return Layout({ours: [f"{name}.{index}"] for ours, index in places.items()}, stacked=False)

    @staticmethod
    def of_critics(state: Mapping[str, Tensor], pattern: str) -> "Layout":
        """`pattern` names a critic's `nn.Sequential`, with {} for its number."""
        members = [pattern.format(0)]
        while _indices(state, pattern.format(len(members))):
            members.append(pattern.format(len(members)))
        *hidden, last = _indices(state, members[0]) or [0]
        places = _body(state, members[0], hidden) | {"head": last}
        return Layout({ours: [f"{member}.{index}" for member in members] for ours, index in places.items()}, True)

    def names(self) -> set[str]:
        return {f"{layer}.{part}" for layers in self.layers.values() for layer in layers for part in ("weight", "bias")}

    def convert(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """Weights, or anything that is named and shaped like them."""
        return {
            f"{ours}.{part}": self._join([tensors[f"{layer}.{part}"].detach().float() for layer in theirs])
            for ours, theirs in self.layers.items()
            for part in ("weight", "bias")
        }

    def _join(self, parts: list[Tensor]) -> Tensor:
        if self.stacked:
            return torch.stack([part.T if part.ndim == 2 else part[None] for part in parts])
        return torch.cat(parts).t()

    def moments(self, state: Mapping[str, Tensor], optimizer: Mapping[str, Any] | None) -> Moments:
        """An optimiser numbers the weights in the order in which `state` lists them."""
        if not optimizer or not optimizer["state"]:
            return {}
        known = self.names()
        numbers = [number for group in optimizer["param_groups"] for number in group["params"]]
        names = [name for name in state if name in known]
        entries = {name: optimizer["state"][number] for name, number in zip(names, numbers, strict=True)}
        if any(entry["exp_avg"].shape != state[name].shape for name, entry in entries.items()):
            raise ValueError("an optimiser's moments are not shaped like its weights")
        first, second = (
            self.convert({name: entry[key] for name, entry in entries.items()}) for key in ("exp_avg", "exp_avg_sq")
        )
        step = torch.as_tensor(entries[names[0]]["step"])
        return {name: {"step": step, "exp_avg": first[name], "exp_avg_sq": second[name]} for name in first}


def _indices(state: Mapping[str, Tensor], sequential: str) -> list[int]:
    places = {name.removeprefix(f"{sequential}.").removesuffix(".weight") for name in state}
    return sorted(int(place) for place in places if place.isdecimal() and f"{sequential}.{place}.weight" in state)


def _body(state: Mapping[str, Tensor], sequential: str, indices: list[int]) -> dict[str, int]:
    """A linear layer's weight is a matrix, and a LayerNorm's a vector."""
    linears = [index for index in indices if state[f"{sequential}.{index}.weight"].ndim == 2]
    norms = [index for index in indices if index not in linears]
    kinds = {"linears": linears, "norms": norms}
    return {f"body.{kind}.{place}": index for kind, found in kinds.items() for place, index in enumerate(found)}


def first_layer(weights: Tensors) -> str:
    return "body.linears.0" if "body.linears.0.weight" in weights else "head"


def input_size(weights: Tensors) -> int:
    return weights[f"{first_layer(weights)}.weight"].shape[-2]


def shape_settings(weights: Tensors) -> Tree:
    widths = [x.shape[-1] for name, x in weights.items() if name.startswith("body.linears") and name.endswith("bias")]
    return {"hidden": widths, "norm": "layer" if "body.norms.0.weight" in weights else None}


def adam_settings(optimizer: Mapping[str, Any] | None) -> Tree:
    if not optimizer:
        return {}
    group = optimizer["param_groups"][0]
    rates: Tree = {name: float(group[name]) for name in ("lr", "eps", "weight_decay")}
    return rates | {"betas": [float(beta) for beta in group["betas"]]}


def temperature_moments(optimizer: Mapping[str, Any] | None) -> Moments:
    if not optimizer or not optimizer["state"]:
        return {}
    (entry,) = optimizer["state"].values()
    return {"log_alpha": {key: torch.as_tensor(entry[key]).reshape(()) for key in ("step", "exp_avg", "exp_avg_sq")}}


def scaled(moments: Moments, factor: float) -> Moments:
    """The moments that Adam would hold, had the loss been `factor` times as large."""
    return {
        name: {**entry, "exp_avg": entry["exp_avg"] * factor, "exp_avg_sq": entry["exp_avg_sq"] * factor**2}
        for name, entry in moments.items()
    }


def refuse_strangers(names: Iterable[str], layouts: Iterable[Layout], path: Path) -> None:
    """A tensor with no place here means another architecture, which would load and then act differently."""
    strangers = sorted(set(names).difference(*(layout.names() for layout in layouts)))
    if strangers:
        raise FileError(f"{path} has layers that supple cannot import, such as {strangers[0]!r:.100}. {SUPPORTED}")
