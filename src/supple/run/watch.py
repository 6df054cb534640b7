"""Findings while training. It only reads, and at ever longer intervals, so a run is the same without it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, astuple
from typing import Any

import numpy as np

from supple.core.collect.episodes import EARLIEST, Episodes
from supple.core.learn.networks import Learner
from supple.diagnose import models, signs
from supple.diagnose.experience import Columns, Ending, Experience, action_parts, from_replay, joined, stretch_of
from supple.diagnose.findings import Finding, Severity, finding, gravest_first
from supple.diagnose.metrics import SETTLED_AFTER, from_metrics, known
from supple.diagnose.values import value_overestimated
from supple.errors import FileError, say
from supple.evaluation.score import MARGIN, Score
from supple.features.cloning import cloning_of
from supple.features.wiring import Features
from supple.store.folder import RunFolder
from supple.store.metrics import History
from supple.store.names import EDGE_MASS_WARNING, FINDINGS
from supple.system import storage

FIRST_LOOK, GROWTH = 2000, 2  # steps
FIRST_LAST_LOOK, LAST_GROWTH = 1000, 1.25  # at the end of a call of `learn`
MODELLED, RECENT, SEGMENT = 3000, 4000, 180  # transitions; the last is of one environment
PATIENCE, LONG_PATIENCE = 2000, 20_000  # updates


class Watch:
    def __init__(self, features: Features, episodes: Episodes, history: History, folder: RunFolder | None) -> None:
        trainer, self.adaptation = features.trainer, features.adaptation
        self.trainer, self.episodes, self.history, self.folder = trainer, episodes, history, folder
        self.config, self.columns = trainer.config, Columns(trainer.groups)
        self.findings: list[Finding] = []  # what holds now: one that training has since refuted is dropped
        self.of_the_start: list[Finding] | None = None  # from the first steps, which explore most; judged once
        self.said: list[str] = []
        self.looked_at = 0

    def look_if_due(self, row: Mapping[str, float], is_last: bool) -> None:
        now = self.trainer.clock.now
        first, growth = (FIRST_LAST_LOOK, LAST_GROWTH) if is_last else (FIRST_LOOK, GROWTH)
        is_cut_off = row.get("train/edge_mass", 0) > EDGE_MASS_WARNING and row["train/n_updates"] >= SETTLED_AFTER
        if is_cut_off and "support_saturated" not in self.said:  # no later step could make up for it
            first, growth = 0, LAST_GROWTH
        if now < max(first, growth * self.looked_at) or not self.trainer.ranks.is_first:
            return
        self.looked_at = now
        try:
            with np.errstate(all="ignore"):
                self.findings = gravest_first(self._look())
        except (ArithmeticError, LookupError, RuntimeError, ValueError) as error:
            say(f"supple could not look for mistakes at step {now:,} ({error!r:.200}). Training goes on.")
        for found in self.findings:
            if found.severity != "note" and found.code not in self.said:
                self.said.append(found.code)
                say(f"[{found.code}] {found.message}")
        self.write()

    def write(self) -> None:
        """For the report. The checkpoint has them too, so a failure loses nothing."""
        if self.folder is not None and (self.findings or (self.folder.path / FINDINGS).exists()):
            with suppress(FileError):
                content = json.dumps([asdict(found) for found in self.findings], indent=1)
                storage.write_atomically(self.folder.own_path() / FINDINGS, content.encode(), sync_folder=False)

    def _look(self) -> Iterator[Finding]:
        table = {name: np.array(column) for name, column in self.history.table.items()}
        yield from from_metrics(table)
        yield from self._not_improving()
        if (age := int(self.episodes.lengths.max())) >= signs.ENDLESS / 2 and not self.episodes.count:
            yield signs.no_time_limit(
                "warning" if age >= signs.ENDLESS else "note", f"No episode ended in {age:,} steps."
            )
        buffer, learner = self.trainer.replay.buffer, self.trainer.learner
        slots, opens = stretch_of(buffer, RECENT, SEGMENT, newest=True)
        if len(slots) < FIRST_LAST_LOOK / 2:
            return
        recent, endings = from_replay(buffer, self.columns, slots, opens), [Ending(*e) for e in self.episodes.endings]
        yield from signs.outside_space(recent)
        yield from signs.reward_spikes(recent)
        yield from signs.time_limit_as_termination(recent, endings)
        oldest = stretch_of(buffer, MODELLED, SEGMENT, newest=False)
        first = from_replay(buffer, self.columns, *oldest)
        yield from self._of_the_start(first, endings)
        # A good policy may hold a reward or a reading still, and a sparse reward may have come in between.
        both = joined([first.only(~np.isin(oldest[0], slots)), recent])
        yield from signs.constant_observation(both)
        if all(np.isclose(total, both.reward[0] * length) for total, length, _ in self.episodes.recent):
            severity: Severity = "warning" if len(endings) >= signs.FEWEST_EPISODES else "note"
            yield from signs.constant_reward(both, endings, severity)
        if self.trainer.updater.count >= PATIENCE and not learner.critic.encoder.carry.size:
            bonus, gamma = _entropy_bonus(table, learner), self.adaptation.gamma
            yield from value_overestimated(learner, buffer, slots, opens, bonus, gamma)

    def _of_the_start(self, seen: Experience, endings: list[Ending]) -> list[Finding]:
        if self.of_the_start is not None:
            return self.of_the_start
        if self.trainer.clock.now < MODELLED or len(seen) < MODELLED / 3:
            return []
        found = list(signs.ending_pays(seen, endings, self.adaptation.final_gamma or self.config.gamma))
        if models.can_model(seen):
            found += models.action_has_no_effect(seen, action_parts(self.trainer.actions))
            if not self.trainer.learner.actor.encoder.carry.size:
                found += models.hidden_state(seen)
        self.of_the_start = found
        return found

    def _not_improving(self) -> Iterator[Finding]:
        episodes, updates = self.episodes, self.trainer.updater.count
        latest = list(episodes.latest)
        if updates < PATIENCE or not 0 < 2 * len(episodes.earliest) <= episodes.count or len(latest) < EARLIEST:
            return
        config = self.config
        has_head_start = config.init_from or config.base is not None or cloning_of(self.trainer.learner) is not None
        before, now = Score.of(episodes.earliest), Score.of(latest)
        if now.mean - before.mean <= MARGIN * np.hypot(before.error, now.error):
            yield finding(
                "not_improving",
                "warning" if updates >= LONG_PATIENCE and not has_head_start else "note",
                f"After {updates:,} updates the last {now.episodes} episodes return {now}, and the first {before}.",
                "Run `supple check`, mend what it finds, and then try `supple tune`.",
            )

    def state_dict(self) -> dict[str, Any]:
        start = None if self.of_the_start is None else list(map(astuple, self.of_the_start))
        findings = list(map(astuple, self.findings))
        return {"findings": findings, "of_the_start": start, "said": self.said, "looked_at": self.looked_at}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.findings, start = [Finding(*fields) for fields in state["findings"]], state["of_the_start"]
        self.of_the_start = None if start is None else [Finding(*fields) for fields in start]
        self.said, self.looked_at = list(state["said"]), int(state["looked_at"])


def _entropy_bonus(table: Mapping[str, np.ndarray], learner: Learner) -> float:
    """The largest over the run's last three quarters, because values lag behind a falling temperature."""
    if "train/entropy" not in table or not learner.temperature.is_in_backup:
        return 0.0
    bonus = known({"bonus": table["train/ent_coef"] * table["train/entropy"]}, "bonus")
    return float(bonus[len(bonus) // 4 :].max(initial=0)) / float(learner.reward_scale.factor)
