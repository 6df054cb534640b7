"""The updates of a vector step at the least cost in Python: native calls on tensors that stay in place.

It draws the same numbers, and runs the same programs, as `Replay.stream` and `Updater` do. So no result depends on it.
"""

from collections.abc import Callable
from functools import partial
from operator import call, setitem

import torch
from torch import Tensor

from supple.accel.bound import Bound, Chain
from supple.core.replay import Draws
from supple.core.trainer import Trainer
from supple.system.seeds import Random
from supple.system.tensors import leaves, with_leaves

MOST_UPDATES = 32  # of a step. With more, Python's share is small anyway

Due = tuple[bool, bool]  # whether an update steps the critic, and the actor


class _Redrawn(Random):
    """It hands out empty tensors, and `fills` draw into them what `random` would have given."""

    def __init__(self, random: Random) -> None:
        self.generator = random.generator
        self.fills: list[Callable[[], object]] = []

    def normal(self, *shape: int) -> Tensor:
        return self._to_fill(shape, torch.float32, Tensor.normal_)

    def uniform(self, *shape: int) -> Tensor:
        return self._to_fill(shape, torch.float32, Tensor.uniform_)

    def integers(self, high: int, *shape: int) -> Tensor:
        return self._to_fill(shape, torch.int64, Tensor.random_, 0, high)

    def _to_fill(self, shape: tuple[int, ...], dtype: torch.dtype, fill: Callable[..., Tensor], *ends: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self.fills.append(partial(fill, tensor, *ends, generator=self.generator))
        return tensor


class _Slot:
    """One update of a step: the gathering of its batch, its noise and its rates."""

    def __init__(self, gather: Bound, trainer: Trainer) -> None:
        updater, random = trainer.updater, _Redrawn(trainer.updater.random)
        self.gather, self.noise = gather, updater.draw_noise(len(gather.results.weight), random)
        self.fills, self.rates = random.fills, updater.rates(trainer.clock.now).clone()
        self.rate_values = self.rates.numpy()
        self.updates: dict[Due, Bound] = {}


class Bursts:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.updater, self.replay = trainer, trainer.updater, trainer.replay
        self.is_possible = trainer.device.type == trainer.replay_device.type == "cpu" and not self.updater.has_user_code
        self.layout: object = None  # of replay's draws
        self._forget()

    def _forget(self) -> None:
        self.compiled = self.updater.compiled
        self.draws: list[Draws] = []  # of each slot
        self.numbers: list[Tensor] = []  # the same, with a leading axis of slots
        self.fills: dict[int, list[Callable[[], object]]] = {}  # which draw them for so many slots
        self.slots: list[_Slot] = []
        self.chains: dict[tuple[Due, ...], Chain] = {}
        self.checks: dict[str, Callable[[], bool]] = {}

    def can_take(self, count: int) -> bool:
        replay = self.replay
        return (
            self.is_possible
            and 0 < count <= min(MOST_UPDATES, replay.batches_at_once)
            and self.updater.is_compiled
            and replay.gathers_natively
            and self._is_own_code_alone()
        )

    def _is_own_code_alone(self) -> bool:
        """The user's code in a network has to be asked before each update."""
        guard = self.updater.compiled.guard
        return guard is not None and not guard.has_user_code

    def start(self, count: int) -> None:
        """The updates may go on after this returns. Nothing may touch replay or the learner before `Updater.wait`."""
        updater, step = self.updater, self.trainer.clock.now
        self.trainer.prepare_sampling()
        before, self.layout = self.layout, self.replay.layout()
        is_same = self.layout == before and self.compiled is updater.compiled
        if not is_same or not all(map(call, self.checks.values())):
            self._forget()
        for fill in self.fills.get(count) or self._plan_draws(count):
            fill()
        dues = tuple(map(updater.due, range(count)))
        if (chain := self.chains.get(dues) or self._bind(dues)) is None:
            for draws in self.draws[:count]:
                updater(self.replay.gather(draws), step)
            return
        for slot in self.slots[:count]:
            for fill in slot.fills:
                fill()
            slot.rate_values[:] = updater.rate_values(step)
            updater.count += 1
        chain.start()

    @torch.inference_mode(False)
    def _plan_draws(self, count: int) -> list[Callable[[], object]]:
        """Replay draws for all the batches at once, and each slot takes its slice."""
        random = _Redrawn(self.replay.random)
        joined = self.replay.draw(count, random)
        drawn = [tensor.unflatten(-1, (count, -1)).movedim(-2, 0) for tensor in leaves(joined)]
        if not self.numbers:
            self.numbers = [tensor.new_empty(MOST_UPDATES, *tensor.shape[1:]) for tensor in drawn]
            self.draws = [with_leaves(joined, own) for own in zip(*self.numbers, strict=True)]
        pairs = zip(self.numbers, drawn, strict=True)
        self.fills[count] = random.fills + [partial(setitem, to[:count].numpy(), ..., new.numpy()) for to, new in pairs]
        return self.fills[count]

    @torch.inference_mode(False)
    def _bind(self, dues: tuple[Due, ...]) -> Chain | None:
        """None until ordinary calls have compiled all the programs, or where they are not all C."""
        if not self._is_own_code_alone():
            return None
        calls: list[Bound] = []
        for place, due in enumerate(dues):
            if place == len(self.slots):
                if (gather := self.replay.gather.bind(self.draws[place])) is None:
                    return None
                self.slots.append(_Slot(gather, self.trainer))
                self.checks.setdefault("gather", gather.holds)
            slot = self.slots[place]
            if due not in slot.updates:
                if (update := self.compiled.bind(slot.gather.results, slot.noise, slot.rates, *due, False)) is None:
                    return None
                slot.updates[due] = update
                self.checks.setdefault("update", update.holds)
            calls += slot.gather, slot.updates[due]
        self.chains[dues] = self.trainer.accelerator.chain(calls)
        return self.chains[dues]
