"""Shares the cores out between the simulator and the update, by timing the steps of the run itself.

No choice that is made here changes a result. So it may try one, and take it back.
"""

import math
from collections.abc import Generator
from time import perf_counter, thread_time
from typing import NamedTuple

from supple.core.collect.local import Local
from supple.core.schedule import Serial
from supple.envs.adapter import Adapter
from supple.envs.copies import spread_of
from supple.envs.parallel.spread import Spread, equal_shares
from supple.envs.vector import Pool
from supple.system.quota import cores

WINDOW_STEPS, WINDOW_SECONDS = 8, 0.15  # that a timing takes at least
TURNS = 3  # into which the timing of rival plans is cut
FIRST_REST, LONGEST_REST = 3.0, 60.0  # seconds between two looks
WORTH_A_LOOK = 3.0  # seconds that the run has lasted, or has yet to last
WORTH_A_MOVE, WORTH_A_CHANGE = 0.93, 0.98  # of the time of a step
MOST_DRIFT = 1.15
CROWDED = 0.8  # a thread's share of its core
AWAKE_SECONDS = 0.003
# What the timings cannot tell beforehand. They only choose what is tried.
CALL_SECONDS, COPY_SECONDS, WAKING_SECONDS = 30e-6, 8e-6, 30e-6
TEAM_OVERHEAD = 0.25  # of an update, for each further thread that shares it

Timed = Generator[None, None, "Timing"]


class Timing(NamedTuple):
    """Seconds of a vector step."""

    whole: float
    stepping: float  # of all copies together
    updating: float  # in this thread
    has_a_core: bool = True


class Plan(NamedTuple):
    threads: int  # of the update
    updates_last: bool = False  # after the simulator's step and on all cores, rather than beside it
    simulator_threads: int | None = None


class Sharing:
    """The loop tells it where each step begins and ends. Between two steps it may change the plan, or move copies."""

    def __init__(self, schedule: Serial) -> None:
        envs = schedule.source.envs if isinstance(schedule.source, Local) else None
        has_choice = spread_of(envs) is not None or hasattr(envs, "share_cores") or isinstance(envs, Pool)
        self.search = _Search(envs, schedule) if envs and has_choice and schedule.trainer.ranks.size == 1 else None
        self.steps: Generator[None, None, None] | None = None  # of the search, which goes on at each step of the loop
        self.began = 0.0, 0.0

    def begin(self, goal: int) -> None:
        """Comes first in each call of `learn`."""
        if self.search is not None:
            self.search.goal = max(goal, self.search.config.steps or 0)
            self.steps = self.steps or self.search.start()
            self.begin_step()

    def begin_step(self) -> None:
        if self.search is not None:
            self.began = perf_counter(), thread_time()

    def end_step(self) -> None:
        if self.search is not None and self.steps is not None:
            self.search.lasted += perf_counter() - self.began[0]
            self.search.worked += thread_time() - self.began[1]
            steps, self.steps = self.steps, None  # if it raises, the next `learn` starts anew
            next(steps)
            self.steps = steps


class _Search:
    """Its generators yield to let the loop take a step."""

    def __init__(self, envs: Adapter, schedule: Serial) -> None:
        trainer = schedule.trainer
        self.envs, self.schedule, self.accelerator, self.config = envs, schedule, trainer.accelerator, trainer.config
        self.spread, self.cores = spread_of(envs), cores()
        self.plan = self.usual = Plan(self.accelerator.threads)
        self.lasted = self.worked = 0.0  # seconds in the loop's steps: by the clock, and on this thread's core
        self.goal = 0

    def start(self) -> Generator[None, None, None]:
        self._apply(self._plans()[0])
        return self._search()

    def _search(self) -> Generator[None, None, None]:
        rest, updater = FIRST_REST, self.schedule.updater
        if self.spread is not None and self.spread.may_move and not self.spread.remotes and not updater.count:
            yield from self._spread_the_warm_up(self.spread)
            rest = 0.0 if updater.count else rest
        while True:
            was_updating, until = updater.count > 0, self.lasted + rest
            while self.lasted < until and (updater.count > 0) == was_updating:
                yield
            yield from self._time()  # the first updates compile
            while not self._is_worth_a_look((yield from self._time())):
                pass
            started = self.lasted
            yield from self._look()
            rest = max(min(2 * rest, LONGEST_REST), 10 * (self.lasted - started))

    def _spread_the_warm_up(self, spread: Spread) -> Generator[None, None, None]:
        """It is too short for a trial, and no update wants the other cores yet."""
        timing = yield from self._time(0)
        counts = self._wanted_counts(spread, timing)
        if timing.has_a_core and self._is_worth_a_look(timing) and counts != spread.counts:
            spread.prepare(len(counts) - 1)
            while not spread.is_prepared():
                yield
            if not self.schedule.updater.count:
                self._move(spread, counts)
                self._apply(self._plans()[0])

    def _is_worth_a_look(self, timing: Timing) -> bool:
        steps_left = (self.goal - self.schedule.trainer.clock.now) / self.envs.spaces.num_envs
        return max(self.lasted, steps_left * timing.whole) >= WORTH_A_LOOK

    def _look(self) -> Generator[None, None, None]:
        spread, timing = self.spread, (yield from self._best_plan())
        if spread is None or not spread.may_move:
            return
        before, plan = spread.counts, self.plan
        self._apply(Plan(1))
        counts = self._wanted_counts(spread, (yield from self._time()))
        self._apply(plan)
        if not timing.has_a_core and not spread.is_asked_for:
            counts = [sum(before)]
        if counts == before:
            return
        if spread.prepare(len(counts) - 1):
            while not spread.is_prepared():
                yield
            timing = yield from self._time()
        self._move(spread, counts)
        after, has_grown = (yield from self._best_plan()), len(counts) > len(before)
        # A machine's speed drifts by more than a move gains. The simulator's own time tells by how much.
        drift = max(after.stepping / timing.stepping, 1) if timing.stepping else 1
        pays = after.whole <= timing.whole * min(drift, MOST_DRIFT) * (WORTH_A_MOVE if has_grown else 1 / WORTH_A_MOVE)
        if not pays or (has_grown and not after.has_a_core):  # a core that is taken from another run is no gain
            self._move(spread, before)
            self._apply(plan)

    def _move(self, spread: Spread, counts: list[int]) -> None:
        if spread.may_move:  # a callback may have asked for the copies meanwhile
            spread.arrange(counts)

    def _wanted_counts(self, spread: Spread, timing: Timing) -> list[int]:
        now, copies = spread.counts, sum(spread.counts)
        helpers = [len(now) - 1] if spread.is_asked_for else range(min(self.cores, copies))
        options = [
            [own, *equal_shares(copies - own, count)]
            for count in helpers
            for own in ({*range(1, copies - count + 1, math.ceil(copies / 64))} if count else [copies])
        ]

        def seconds(counts: list[int]) -> float:
            return expected_seconds(timing, counts, self._free_threads(counts), self.schedule.trainer.overlaps)

        least = min(map(seconds, options))
        best = min(
            (one for one in options if WORTH_A_CHANGE * seconds(one) <= least), key=lambda one: (len(one), seconds(one))
        )
        enough = WORTH_A_CHANGE if len(best) == len(now) else WORTH_A_MOVE
        return best if seconds(best) < enough * seconds(now) else now

    def _free_threads(self, counts: list[int]) -> int:
        least = 1 if self.config.threads == "auto" else self.schedule.trainer.machine.threads
        return min(max(self.cores - len(counts) + 1, least), self.usual.threads)

    def _plans(self) -> list[Plan]:
        """The likeliest first."""
        most, overlaps = self.usual.threads, self.schedule.trainer.overlaps
        if self.spread is not None:
            plans = [Plan(self._free_threads(self.spread.counts))]
            if self.spread.remotes and plans[0].threads < most and not (self.spread.may_move and overlaps):
                plans += [Plan(most, True), Plan(most)]  # the second is for a simulator that mostly waits
        elif self.config.parallel or not hasattr(self.envs, "share_cores"):
            plans = [Plan(most), Plan(most, True), Plan(self._free_threads([0] * (self.config.parallel or self.cores)))]
        else:
            shares = {1, self.cores // 2 or 1, self.cores - 1 or 1, self.cores}
            plans = [Plan(most, True, self.cores), Plan(most, False, self.cores)]
            plans += [Plan(self._free_threads([0] * share), False, share) for share in sorted(shares)]
        halved = [plan._replace(threads=plan.threads // 2) for plan in plans if plan.threads > 3]  # for small networks
        return list(dict.fromkeys(plans + halved))

    def _best_plan(self) -> Timed:
        """Tries each, in turns because a machine's speed drifts, and stays with the quickest."""
        plans = self._plans()
        turns = 1 if len(plans) == 1 else TURNS
        timings: dict[Plan, list[Timing]] = {plan: [] for plan in plans}
        for plan in plans * turns:
            self._apply(plan)
            timings[plan].append((yield from self._time(WINDOW_SECONDS / turns, math.ceil(WINDOW_STEPS / turns))))
        medians = {plan: sorted(own)[turns // 2] for plan, own in timings.items()}
        self._apply(min(medians, key=lambda plan: medians[plan].whole))
        return medians[self.plan]

    def _apply(self, plan: Plan) -> None:
        self.plan, self.schedule.updates_last = plan, plan.updates_last
        self.accelerator.set_threads(plan.threads)
        if plan.simulator_threads is not None:
            self.envs.share_cores(plan.simulator_threads)  # type: ignore[attr-defined]
        if self.spread is not None:
            has_own_cores = len(self.spread.counts) + plan.threads - 1 <= self.cores
            for helper in self.spread.helpers:
                helper.awake_seconds = AWAKE_SECONDS * has_own_cores

    def _time(self, seconds: float = WINDOW_SECONDS, fewest_steps: int = WINDOW_STEPS) -> Timed:
        yield  # the step after a change
        first, steps = self._clocks(), 0
        while steps < fewest_steps or self.lasted - first[0] < seconds:
            yield
            steps += 1
        passed = ((late - early) / steps for late, early in zip(self._clocks(), first, strict=True))
        whole, stepping, updating, worked, simulated = passed
        is_spread = self.spread is not None and bool(self.spread.remotes)  # then this thread may sleep while it waits
        return Timing(
            whole, stepping, updating, simulated > CROWDED * stepping if is_spread else worked > CROWDED * whole
        )

    def _clocks(self) -> tuple[float, ...]:
        return self.lasted, self.envs.seconds, self.schedule.seconds, self.worked, self.envs.processor_seconds


def expected_seconds(timing: Timing, counts: list[int], threads: int, overlaps: bool) -> float:
    """Of stepping and updating, with so many copies in each process. `timing` has the update on one thread."""
    (own, *others), each = counts, timing.stepping / sum(counts)
    here = own * each + len(others) * CALL_SECONDS + sum(others) * COPY_SECONDS
    there = max(others) * (each + COPY_SECONDS) + WAKING_SECONDS if others else 0
    updating = timing.updating * (1 + TEAM_OVERHEAD * (threads - 1))
    if not overlaps:
        return max(here, there) + updating / threads
    return max(here, there, (here + updating) / threads)
