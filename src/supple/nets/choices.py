"""π for an action of several parts: discrete entries in stages, each given those before, then a Gaussian given all."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from supple.maths.categorical import NEVER, gumbel, one_hot_max, without
from supple.nets.layers import Linear
from supple.spaces import ActionMap

MOST_STAGES = 4  # they run one after another. Beyond four entries, neighbours share a stage and are drawn side by side
MOST_LISTED = 16  # combinations, up to which the actor's loss sums over them all
SAMPLES = 8  # that stand for more combinations
WIDTH = 64  # of the layer through which a part depends on earlier ones


class Chosen(NamedTuple):
    one_hot: Tensor  # [K, batch, value]
    log_prob: Tensor  # [K, batch]
    gaussian: Tensor  # [K, batch, 2 × continuous]: the means, then the raw log σ


class Stage(nn.Module):
    """Some discrete entries, as a table [value, entry] in which the shorter ones are padded."""

    places: Tensor
    is_padding: Tensor

    def __init__(self, sizes: np.ndarray, starts: np.ndarray, is_first: bool, is_last: bool) -> None:
        super().__init__()
        values = np.arange(sizes.max())[:, None]
        self.shape, self.size = (len(values), len(sizes)), len(values) * len(sizes)
        # Where each cell's value lies among those of all entries.
        self.register_buffer("places", torch.tensor(starts + values * (values < sizes)).flatten(), persistent=False)
        self.register_buffer("is_padding", torch.tensor(values >= sizes), persistent=False)
        self.given_earlier = None if is_first else _zero(Linear(WIDTH, self.size, None))
        self.for_later = None if is_last else Linear(self.size, WIDTH, None)

    def table(self, flat: Tensor) -> Tensor:
        return flat.index_select(-1, self.places).unflatten(-1, self.shape)


class Choices(nn.Module):
    """The actor's head gives each part's own output. To that, this adds what follows from the parts before it.

    One hidden layer serves all stages, and each choice is added to it (NADE, Larochelle and Murray 2011).
    """

    cells: Tensor
    listed: Tensor | None

    def __init__(self, features: int, actions: ActionMap) -> None:
        super().__init__()
        sizes, starts = np.array(actions.masks.choices), np.array(actions.masks.starts)
        members = np.array_split(np.arange(len(sizes)), min(len(sizes), MOST_STAGES))
        last = len(members) - (not actions.continuous)
        self.stages = [Stage(sizes[own], starts[own], i == 0, i == last) for i, own in enumerate(members)]
        self.layers = nn.ModuleList(self.stages)
        self.context = Linear(features, WIDTH, None) if last else None
        self.gaussian = _zero(Linear(WIDTH, 2 * actions.continuous, None)) if actions.continuous else None
        self.outputs = [*(stage.size for stage in self.stages), 2 * actions.continuous]
        cells = torch.cat([stage.places + stage.is_padding.flatten() * sizes.sum() for stage in self.stages])
        self.register_buffer("cells", cells.argsort()[: sizes.sum()], persistent=False)
        is_few = math.prod(actions.masks.choices) <= MOST_LISTED
        self.register_buffer("listed", _combinations(actions.masks.choices) if is_few else None, persistent=False)

    def at_random(self, forbidden: Tensor | None, noise: Tensor) -> Tensor:
        """Each entry takes any of its allowed values, with equal odds."""
        scores = noise if forbidden is None else without(noise, forbidden)
        picks = [one_hot_max(stage.table(scores), -2).flatten(-2) for stage in self.stages]  # padding loses the tie
        return torch.cat(picks, -1).index_select(-1, self.cells)

    def most_likely(self, features: Tensor, output: Tensor, forbidden: Tensor | None) -> Chosen:
        """Stage by stage."""
        return self._choose(features, output, forbidden, 1, lambda stage, logits: logits)

    def sample(self, features: Tensor, output: Tensor, forbidden: Tensor | None, noise: Tensor, count: int) -> Chosen:
        """`noise` is standard normal, [batch, value]. A row's further draws take that of the rows after it."""
        drawn = gumbel(noise)[None]
        if count > 1:
            shifts = torch.arange(count, device=noise.device)[:, None] * (noise.shape[1] + 1)
            index = (torch.arange(noise.numel(), device=noise.device) + shifts) % noise.numel()
            drawn = drawn.flatten().index_select(0, index.flatten()).view(count, *noise.shape)
        return self._choose(features, output, forbidden, count, lambda stage, logits: logits + stage.table(drawn))

    def every(self, features: Tensor, output: Tensor, forbidden: Tensor | None) -> Chosen:
        assert self.listed is not None
        listed = self.listed[:, None]
        return self._choose(
            features, output, forbidden, len(listed), lambda stage, logits: stage.table(listed).expand_as(logits)
        )

    def _choose(
        self,
        features: Tensor,
        output: Tensor,
        forbidden: Tensor | None,
        count: int,
        score: Callable[[Stage, Tensor], Tensor],
    ) -> Chosen:
        """`count` actions for each row. Each entry takes the value to which `score` gives the most."""
        *own, gaussian = output.expand(count, -1, -1).split(self.outputs, -1)
        hidden = output if self.context is None else self.context(features).expand(count, -1, -1)
        picks, log_prob = [], output.new_zeros(())
        for stage, logits in zip(self.stages, own, strict=True):
            if stage.given_earlier is not None:
                logits = logits + _apply(stage.given_earlier, hidden.relu())
            logits = logits.unflatten(-1, stage.shape)
            logits = logits if forbidden is None else without(logits, stage.table(forbidden))
            logits = logits.masked_fill(stage.is_padding, 2 * NEVER)  # even where a last state allows nothing
            pick = one_hot_max(score(stage, logits.detach()), -2)
            log_prob = log_prob + (pick * logits.log_softmax(-2)).sum((-2, -1))
            picks.append(pick.flatten(-2))
            if stage.for_later is not None:
                hidden = hidden + _apply(stage.for_later, picks[-1])
        if self.gaussian is not None:
            gaussian = gaussian + _apply(self.gaussian, hidden.relu())
        return Chosen(torch.cat(picks, -1).index_select(-1, self.cells), log_prob, gaussian)


def _apply(layer: Linear, x: Tensor) -> Tensor:
    return layer(x.flatten(0, 1)).float().view(x.shape[0], x.shape[1], layer.weight.shape[1])


def _zero(layer: Linear) -> Linear:
    """So that the parts start independent."""
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _combinations(sizes: list[int]) -> Tensor:
    return torch.stack([torch.cat(rows) for rows in itertools.product(*map(torch.eye, sizes))])
