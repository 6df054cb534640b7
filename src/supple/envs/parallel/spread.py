"""One `Stepper` here and one in each helper, which together act as one.

A copy's seed and actions depend on its number alone, so where it steps changes no result.
"""

import math
import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate, chain, count, pairwise, takewhile
from typing import Any

from supple.envs.parallel.helper import Helper, LostError
from supple.envs.parallel.packing import pack_whole
from supple.envs.parallel.reach import Bridge, Handle, StandIn
from supple.envs.stepper import Rules, Start, Stepped, Stepper
from supple.errors import EnvError, say, warn
from supple.system.process import MOST_RESTARTS, START_SECONDS, STEPS_TO_FORGIVE
from supple.system.seeds import derive_seed

CLOSE_SECONDS = 5.0
_KEYS = count()


class Remote:
    """The copies that one helper holds."""

    def __init__(self, helper: Helper, numbers: range) -> None:
        self.helper, self.numbers, self.key, self.life = helper, numbers, next(_KEYS), helper.life
        self.own_states: Sequence[Any] = [[] for _ in numbers]  # the latest that are known
        self.starts: list[Start] | None = None  # of a replacement, until a step has told of them
        self.loss: LostError | None = None  # that was met while sending
        self.losses, self.lost_at = 0, 0

    @property
    def name(self) -> str:
        first, last = self.numbers.start, self.numbers.stop - 1
        return "the process of " + (f"environments {first} to {last}" if last > first else f"environment {first}")

    def send(self, name: str, *arguments: Any) -> None:
        """A loss is raised by `receive`."""
        try:
            if self.life != self.helper.life:
                raise self.loss or LostError("has ended.")
            self.helper.send(self.key, name, *arguments)
        except LostError as error:
            self.loss = error

    def receive(self, seconds: float = math.inf) -> Any:
        try:
            if self.life != self.helper.life:
                raise self.loss or LostError("has ended.")
            return self.helper.receive(self.name, seconds)
        except LostError as error:
            self.loss = error
            raise

    def ask(self, name: str, *arguments: Any, seconds: float = math.inf) -> Any:
        self.send(name, *arguments)
        return self.receive(seconds)

    def part(self, values: Any) -> Any:
        return values[self.numbers.start : self.numbers.stop]


class Spread:
    """This process keeps the first copies, and always at least one.

    Args:
        home: With the copies that are here.
        factory: A pickled function that makes a number of further copies.
        timeout: Seconds in which a helper has to finish a step or a reset, or be replaced.
        may_move: Whether a copy pickles whole, so that it can go on in another process.
    """

    def __init__(self, home: Stepper, factory: bytes, timeout: float, may_move: bool) -> None:
        self.home, self.factory, self.timeout = home, factory, timeout
        self.may_move, self.is_asked_for = may_move, False  # the latter where the user has set the number of processes
        self.helpers: list[Helper] = []
        self.owns_helpers = True
        self.followers: set[Spread] = set()  # which have copies in these helpers too
        self.remotes: list[Remote] = []
        self.rules, self.steps = Rules(), 0
        self.info_keys: Sequence[str] | None = None  # those that helpers send; None is all
        self.has_begun = False

    @property
    def counts(self) -> list[int]:
        """Of the copies in each process."""
        return [len(self.home.envs), *(len(remote.numbers) for remote in self.remotes)]

    def follow(self, other: "Spread") -> None:
        """Takes equal shares in the other one's processes, even in those that it has left to the update."""
        self.helpers, self.owns_helpers = other.helpers, False
        other.followers.add(self)
        idle = takewhile(lambda helper: helper.is_ready, other.helpers[len(other.remotes) :])
        counts = equal_shares(sum(self.counts), min(len(other.counts) + len([*idle]), sum(self.counts)))[::-1]
        if self.may_move and counts != self.counts:
            self.arrange(counts)

    def hire(self, count: int) -> list[Helper]:
        self.helpers += [Helper() for _ in range(count - len(self.helpers))]
        return self.helpers[:count]

    def make_further(self, counts: Sequence[int]) -> None:
        """So many copies in each helper. `bind` waits for them."""
        places = pairwise(accumulate(counts, initial=len(self.home.envs)))
        self.remotes = [
            Remote(helper, range(*ends)) for helper, ends in zip(self.hire(len(counts)), places, strict=True)
        ]
        for remote in self.remotes:
            remote.send("make", self.factory, remote.numbers)

    def bind(self, rules: Rules) -> None:
        self.rules = rules
        self.home.bind(rules)
        for remote in self.remotes:
            try:
                if remote.helper.owes_answer:
                    remote.receive(self.timeout + START_SECONDS)
                remote.ask("bind", rules)
            except LostError as error:
                raise EnvError(f"{remote.name.capitalize()} {error} To see the fault here, set parallel=1.") from None

    def reset(self, seeds: Sequence[int]) -> list[Start]:
        return self._everywhere("reset", seeds, self.timeout)

    def repeat(self, episodes: Sequence[Any]) -> list[Start]:
        return self._everywhere("repeat", episodes, math.inf)

    def load_own_states(self, states: Sequence[Any]) -> None:
        for remote in self.remotes:
            remote.own_states = [*remote.part(states), *remote.own_states[len(remote.part(states)) :]]
        self._everywhere("load_own_states", states, math.inf)

    def _everywhere(self, name: str, values: Sequence[Any], seconds: float) -> list[Any]:
        self.has_begun = False
        for remote in self.remotes:
            remote.send(name, remote.part(values))
        try:
            results = getattr(self.home, name)(values[: len(self.home.envs)]) or []
            for remote in self.remotes:
                results += self._answer(remote, name, (remote.part(values),), seconds) or []
                remote.starts = None
        except Exception:
            self._settle()
            raise
        return results

    def _answer(self, remote: Remote, name: str, arguments: tuple[Any, ...], seconds: float) -> Any:
        """To a call that was sent. If the helper is lost, its replacement is asked."""
        while True:
            try:
                return remote.receive(seconds)
            except LostError as error:
                self._replace(remote, error)
                remote.send(name, *arguments)

    def rest(self, number: int) -> None:
        remote = next((remote for remote in self.remotes if number in remote.numbers), None)
        if remote is None:
            return self.home.rest(number)
        with suppress(LostError):
            remote.ask("rest", number, seconds=self.timeout)

    def begin(self, actions: Sequence[Any]) -> None:
        for remote in self.remotes:
            if remote.starts is None:
                remote.send("step_briefly", remote.part(actions), self.info_keys)
        self.has_begun = True

    def step(self, actions: Sequence[Any]) -> Stepped:
        if not self.remotes:
            return self.home.step(actions)
        if not self.has_begun:
            self.begin(actions)
        self.has_begun, self.steps = False, self.steps + 1
        try:
            return _joined([self.home.step(actions[: len(self.home.envs)]), *map(self._stepped, self.remotes)])
        except Exception:
            self._settle()
            raise

    def _stepped(self, remote: Remote) -> Stepped:
        if remote.starts is None:
            try:
                return remote.receive(self.timeout)
            except LostError as error:
                self._replace(remote, error)
        assert remote.starts is not None
        starts, remote.starts, size = remote.starts, None, len(remote.numbers)
        rows, masks = [start.obs for start in starts], [start.mask for start in starts if start.mask is not None]
        by_number, no = dict(zip(remote.numbers, starts, strict=True)), [False] * size
        return Stepped(rows, [0.0] * size, no, no, [{}] * size, masks, by_number, 0, 0, remote.numbers)

    def _settle(self) -> None:
        """After an error, the others finish their step, so that their state can be saved."""
        for remote in self.remotes:
            with suppress(LostError):
                remote.helper.settle(self.timeout)

    def _replace(self, remote: Remote, error: LostError) -> None:
        """Its copies are made anew, with the state that they had at the last checkpoint."""
        while True:
            remote.losses = 1 if self.steps - remote.lost_at >= STEPS_TO_FORGIVE else remote.losses + 1
            remote.lost_at, news = self.steps, f"{remote.name.capitalize()} {error}"
            if remote.losses > MOST_RESTARTS:
                remote.losses = 0
                raise EnvError(
                    f"{news} It has been replaced {MOST_RESTARTS} times in a row, so training stops. "
                    "To see the fault in this process, set parallel=1."
                ) from None
            warn(f"{news} It is replaced, and its unfinished episodes are cut.")
            remote.life, remote.loss = remote.helper.life, None
            seeds = [derive_seed(self.steps, "replacement", number) for number in remote.numbers]
            try:
                remote.ask("make", self.factory, remote.numbers, seconds=self.timeout + START_SECONDS)
                remote.ask("bind", self.rules)
                remote.ask("load_own_states", remote.own_states)
                remote.starts = remote.ask("reset", seeds, seconds=self.timeout)
                return
            except LostError as again:
                error = again
            except Exception as again:  # the lost one may still hold a licence or a port
                remote.helper.end()
                error = remote.loss = LostError(f"could not start again: {again!r:.300}.")

    def own_states(self) -> list[Any]:
        for remote in self.remotes:
            with suppress(LostError):
                remote.own_states = remote.ask("own_states", seconds=self.timeout)
        return self.home.own_states() + [state for remote in self.remotes for state in remote.own_states]

    def hand_out(self) -> list[Any]:
        """All copies, which from now on stay where they are. Those that moved unasked come back first."""
        if self.may_move and not self.is_asked_for:
            self.arrange([sum(self.counts)])
        self.may_move = False
        return self.home.envs + [stand_in for remote in self.remotes for stand_in in self._stand_ins(remote)]

    def _stand_ins(self, remote: Remote) -> list[StandIn]:
        bridge = Bridge(partial(self._reach, remote), lambda: remote.helper.life)
        return [StandIn(bridge, Handle(number, None)) for number in remote.numbers]

    def _reach(self, remote: Remote, *arguments: Any) -> bytes:
        if remote not in self.remotes:
            raise EnvError("This environment is closed, and its process has ended.")
        remote.send("reach", *arguments)
        return self._answer(remote, "reach", arguments, math.inf)

    def prepare(self, count: int) -> bool:
        """Starts so many helpers, for a later `arrange`, and returns at once. False if they are running already."""
        new = [helper for helper in self.hire(count) if helper.process is None]
        with self._or_staying():
            pack_whole(self.home.envs[0] if new else None)
            for helper in new:
                helper.send(-1, "load_module", type(self.home.envs[0].unwrapped).__module__)
        return bool(new)

    def is_prepared(self) -> bool:
        starting = [helper for helper in self.helpers[len(self.remotes) :] if helper.owes_answer]
        if not all(helper.has_answer() for helper in starting):
            return False
        with self._or_staying():
            for helper in starting:
                helper.receive("a helper")
        return True

    @contextmanager
    def _or_staying(self) -> Iterator[None]:
        """Nobody asked for these helpers, so their failure ends no run."""
        try:
            yield
        except Exception as error:
            self.may_move = False
            say(f"The environments cannot move to further cores ({error!r:.200}). parallel=1 skips the attempt.")

    def arrange(self, counts: Sequence[int]) -> None:
        """Moves copies, with all their state, until each process holds so many."""
        wanted = [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]
        try:
            for remote, numbers in zip(self.remotes, [*wanted[1:], *[range(0)] * len(self.remotes)], strict=False):
                if leaving := [number for number in remote.numbers if number not in numbers]:
                    self.home.put(pickle.loads(remote.ask("take_packed", leaving, seconds=self.timeout)))
        except LostError:  # all stay where they were, and the next step replaces those that are lost
            wanted = [range(self.remotes[0].numbers.start), *(remote.numbers for remote in self.remotes)]
        helpers = self.hire(len(wanted) - 1)
        self.remotes = self.remotes[: len(helpers)] + [
            Remote(helper, range(0)) for helper in helpers[len(self.remotes) :]
        ]
        for remote, numbers in zip(self.remotes, wanted[1:], strict=True):
            remote.numbers, remote.own_states = numbers, [[] for _ in numbers]
            with suppress(LostError):
                packed = pack_whole(self.home.take(numbers))
                remote.ask("put_packed", packed, seconds=self.timeout + START_SECONDS)
                remote.ask("bind", self.rules)

    def close(self) -> None:
        """Each helper gets a moment to close its environments."""
        with ExitStack() as stack:
            for helper in self.helpers if self.owns_helpers else ():
                stack.callback(helper.end)
            for spread in (*self.followers, self):
                stack.callback(spread._close_remotes)
            self.home.close()

    def _close_remotes(self) -> None:
        remotes, self.remotes = self.remotes, []
        for remote in remotes:
            remote.send("close")
        for remote in remotes:
            with suppress(LostError):
                remote.receive(CLOSE_SECONDS)


def equal_shares(copies: int, processes: int) -> list[int]:
    """The first process has other work too, so the last ones get what is left over."""
    return [(copies + index) // processes for index in range(processes)]


def _joined(parts: list[Stepped]) -> Stepped:
    rows, rewards, terminated, truncated, infos, masks, starts, seconds, worked, lost = zip(*parts, strict=True)
    if any(masks):
        masks = tuple(part.masks or [None] * len(part.rows) for part in parts)
    columns = ([*chain(*column)] for column in (rows, rewards, terminated, truncated, infos, masks))
    all_starts = {number: start for own in starts for number, start in own.items()}
    return Stepped._make([*columns, all_starts, sum(seconds), sum(worked), [*chain(*lost)]])
