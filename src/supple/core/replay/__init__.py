"""Replay, as the rest of supple sees it: records go in, and batches come out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from supple.accel import Accelerator
from supple.config import Config
from supple.core.record import SLOTS_OF_A_SOURCE, Batch, Chunk, Field, Record
from supple.core.replay.batches import Batches
from supple.core.replay.buffer import Chunks, ReplayBuffer
from supple.core.replay.indices import Numbers, Uniform, make_indices
from supple.core.replay.shifts import Offsets, Shifts
from supple.spaces import ActionMap, Groups
from supple.system.seeds import Random
from supple.system.tensors import Tree, leaves, map_tensors, with_leaves

BYTES_SAMPLED_AT_ONCE = 2**27

Draw = Callable[[int], tuple[Tensor, Tensor]]  # that many rows, and their environments
Sampler = Callable[[Batches, Draw, Random, int], Batch]


class BatchSource(Protocol):
    """Steps beside replay's own, which have a share of each batch. They are saved with the run, under `name`."""

    name: str
    batches: Batches  # its buffer may be replaced as it grows
    indices: Uniform

    @property
    def share(self) -> float:
        """Of each batch. It has to be 0 while the source is empty."""

    def state_dict(self) -> dict[str, Any] | None: ...

    def load(self, state: Mapping[str, Any], chunks: Chunks) -> None:
        """It is called once for what each rank stored."""


class Augmentation(Protocol):
    copies: int  # of each row, in what `augment` returns
    can_compile: bool  # whether `augment` may be compiled with the gathering

    def augment(self, batch: Batch) -> Batch: ...


class Draws(NamedTuple):
    """The random numbers of some batches. Along each tensor's last axis, every batch has an equal slice."""

    shares: tuple[Numbers, ...]  # for each source's share of a batch
    shifts: Offsets


class Stored(NamedTuple):
    """One rank's replay in a checkpoint."""

    state: Mapping[str, Any]
    read_chunks: Callable[[int, int], Chunks]  # those between two slots


class _Share(NamedTuple):
    batches: Batches
    indices: Uniform
    size: int  # samples in each batch


class Replay:
    """Before the first step, a feature may replace `batches`, add to `sources`, and set `sampler` or `augmentation`."""

    def __init__(
        self,
        groups: Groups,
        actions: ActionMap,
        envs: int,
        config: Config,
        device: torch.device,
        accelerator: Accelerator,
        fields: Sequence[Field] = (),
    ) -> None:
        layout = groups.layout() | {field.name: (field.shape, field.dtype) for field in fields if not field.is_signal}
        signals = [field.name for field in fields if field.is_signal]
        self.buffer = ReplayBuffer(layout, actions.size, config.replay.capacity, envs, device, signals)
        self.batches = Batches(self.buffer, config)
        self.sources: list[BatchSource] = []
        self.sampler: Sampler | None = None  # one whose draws depend on what it has gathered, so it is not compiled
        self.augmentation: Augmentation | None = None
        self.random = Random(config.seed, "replay", device)
        self.shifts = Shifts(groups, config.images.shift)

        self.rows = config.batch_size
        self.length = config.recurrent.length if config.recurrent.memory else 1  # rows of a sample
        self.indices = make_indices(config, self.buffer, self.samples)
        batch_bytes = 2 * config.batch_size * config.history * self.buffer.bytes_per_step
        self.batches_at_once = 1 if self.wants_errors else max(BYTES_SAMPLED_AT_ONCE // batch_bytes, 1)
        self._take_errors = accelerator.compile(self._hand_to_indices, "Sampling", can=device.type == "cpu")
        self.gather = accelerator.compile(self._gather_one, "Sampling", can=device.type == "cpu")
        self._layout: object = None

    @property
    def samples(self) -> int:
        """How many are drawn for each batch."""
        return self.rows // ((self.augmentation.copies if self.augmentation else 1) * self.length)

    def declare(self, field: Field) -> None:
        """A field of the observations that shows only once the run is under way. The steps before it have zeros."""
        for batches in self._all_batches():
            batches.buffer.declare(field)
        self.gather.forget()

    def add(self, record: Record, envs: slice | None = None) -> None:
        """A step of all environments, or of those in `envs`."""
        self.buffer.add(record, envs)
        self.indices.follow(self.buffer, record.real, envs)

    def set_backup(self, n_step: int, gamma: float) -> None:
        span = self.batches.span
        for batches in self._all_batches():
            batches.set_backup(n_step, gamma)
        if self.batches.span != span:
            self.gather.forget()

    def own_rows(self) -> Tensor:
        """For each row of a batch, whether it comes from replay's own buffer."""
        is_own = torch.arange(self.samples) < sum(
            size for batches, _, size in self._shares() if batches is self.batches
        )
        return is_own.repeat_interleave(self.length).repeat(self.augmentation.copies if self.augmentation else 1)

    def cut(self, where: Tensor) -> None:
        """The next observation of these environments does not follow from their last."""
        self.buffer.cut(where)

    def sample(self, count: int) -> list[Batch]:
        """`count` fresh batches. They are the same, but for rounding, whether or not the gathering is compiled."""
        return list(self.stream(count))

    def stream(self, count: int) -> Iterable[Batch]:
        """The same, each gathered only when it is asked for. Replay may not change meanwhile."""
        batches: Iterable[Batch]
        if self.sampler is not None:
            batches = _split(self._by_sampler(self.sampler, self._shares(), count), count, 0)
        elif self.gather.is_on:
            batches = map(self.gather, _split(self.draw(count), count, -1))
            if self.augmentation is not None and self.augmentation.can_compile:
                return batches
        else:  # together, which in PyTorch costs little more than one
            batches = _split(self._gather(self.draw(count), count), count, 0)
        return batches if self.augmentation is None else map(self.augmentation.augment, batches)

    @property
    def gathers_natively(self) -> bool:
        """Whether a batch is what `gather` makes of a slice of `draw`, and no more."""
        is_plain = self.augmentation is None or self.augmentation.can_compile
        return self.gather.is_on and self.sampler is None and is_plain

    @property
    def wants_errors(self) -> bool:
        return self.indices.wants_errors

    def take_errors(self, batch: Batch, error: Tensor) -> None:
        """If it `wants_errors`, this follows each update of the critics, with their error on each row of its batch."""
        if (own := self._shares()[0]).indices is self.indices:
            self._take_errors(error.to(self.buffer.device), batch.weight.to(self.buffer.device), own.size)

    def _hand_to_indices(self, error: Tensor, weight: Tensor, samples: int) -> None:
        """A sample's error is the mean over its augmented copies and the steps of its sequence."""
        error, counts = (x.view(-1, self.samples, self.length)[:, :samples] for x in (error, weight > 0))
        self.indices.take_errors(self.buffer, (error * counts).sum((0, 2)) / counts.sum((0, 2)))

    def _all_batches(self) -> list[Batches]:
        return [self.batches, *(source.batches for source in self.sources)]

    def _shares(self) -> list[_Share]:
        left = samples = self.samples
        others = []
        for source in self.sources:
            if size := min(round(source.share * samples), left):
                others.append(_Share(source.batches, source.indices, size))
                left -= size
        return [_Share(self.batches, self.indices, left), *others] if left else others

    def layout(self) -> object:
        """While it is equal, `draw` takes the same random numbers, and `gather` makes the same use of them."""
        now = [(batches.buffer, batches.buffer.is_uneven, size) for batches, _, size in self._shares()]
        if now != self._layout:
            self._layout = now
            self.gather.forget()
        return now

    def draw(self, count: int, random: Random | None = None) -> Draws:
        """All the randomness of `count` batches, each tensor just as `random` gave it."""
        self.layout()
        random = random or self.random
        numbers = (indices.draw(batches.buffer, random, count * size) for batches, indices, size in self._shares())
        return Draws(tuple(numbers), self.shifts.draw(random, count * self.samples))

    def _gather_one(self, draws: Draws) -> Batch:
        batch, augmentation = self._gather(draws, 1), self.augmentation
        return augmentation.augment(batch) if augmentation is not None and augmentation.can_compile else batch

    def _gather(self, draws: Draws, count: int) -> Batch:
        """`count` batches in one. It draws nothing and reads nothing back."""
        parts = []
        for (batches, indices, _), numbers in zip(self._shares(), draws.shares, strict=True):
            part = batches.at(*indices.locate(batches.buffer, numbers))
            parts.append(
                part._replace(weight=indices.weigh(batches.buffer, part.weight.view(-1, self.length)).flatten())
            )
        return self.shifts.augment(_joined(parts, count), draws.shifts)

    def _by_sampler(self, sampler: Sampler, shares: list[_Share], count: int) -> Batch:
        parts = [
            sampler(batches, partial(indices.sample, batches.buffer, self.random), self.random, count * size)
            for batches, indices, size in shares
        ]
        return self.shifts.augment(_joined(parts, count), self.shifts.draw(self.random, count * self.samples))

    def chunks(self) -> Iterator[Chunk]:
        """The stored steps, which `state_dict` leaves out so that checkpoints can share them."""
        for index, batches in enumerate(self._all_batches()):
            for chunk in batches.buffer.chunks():
                yield chunk._replace(start=index * SLOTS_OF_A_SOURCE + chunk.start)

    def state_dict(self) -> dict[str, Any]:
        others = {source.name: source.state_dict() for source in self.sources}
        return {"ring": self.buffer.state_dict(), **others, "priorities": self.indices.state_dict()}

    def load(self, stored: Sequence[Stored], own: Stored | None, rank: int, ranks: int) -> bool:
        """From what each rank stored. Without one that is this rank's `own`, the steps are dealt out anew.

        Returns whether every step lies where it did.
        """
        for index, source in enumerate(self.sources, 1):
            for share in stored:
                if share.state.get(source.name):
                    source.load(share.state[source.name], _chunks_of(share, index))
        if own is None:
            self.buffer.load_several([(share.state["ring"], _chunks_of(share, 0)) for share in stored], rank, ranks)
        is_in_place = own is not None and self.buffer.load(own.state["ring"], _chunks_of(own, 0))
        self.indices.load(self.buffer, own.state.get("priorities") if own and is_in_place else None)
        return is_in_place


def _chunks_of(stored: Stored, source: int) -> Chunks:
    first = source * SLOTS_OF_A_SOURCE
    return ((start - first, tensors) for start, tensors in stored.read_chunks(first, first + SLOTS_OF_A_SOURCE))


def _joined(parts: list[Batch], count: int) -> Batch:
    """So that each of `count` equal pieces has its share of every part, and weights whose mean is 1."""

    def interleaved(*fields: Tensor) -> Tensor:
        return torch.cat([field.unflatten(0, (count, -1)) for field in fields], 1).flatten(0, 1)

    joined = parts[0] if len(parts) == 1 else map_tensors(interleaved, *parts)
    weight = joined.weight.view(count, -1)
    return joined._replace(weight=(weight / weight.mean(1, keepdim=True).clamp(min=1e-9)).flatten())


def _split(joined: Tree, count: int, axis: int) -> list[Tree]:
    if count == 1:
        return [joined]
    pieces = zip(*(field.chunk(count, axis) for field in leaves(joined)), strict=True)
    return [with_leaves(joined, fields) for fields in pieces]
