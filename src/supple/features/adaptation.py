"""The settings that are `auto`. They open by the steps before the first update, and change where the run stalls."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from supple.config import USUAL_N_STEP, Config
from supple.core.part import Part
from supple.core.replay.buffer import ReplayBuffer
from supple.core.trainer import Trainer
from supple.features import horizon
from supple.features.cloning import cloning_of
from supple.features.demonstrations.source import Demonstrations
from supple.features.earnings import LIFE, Earnings, latest_earnings
from supple.features.limits import EXPLORE_GENTLY
from supple.features.pace import forgetting
from supple.features.plateau import Trial

FORGOTTEN = 0.52  # a backup lasts while the observations have lost less of their correlation: about half
LONGEST = 4  # steps. Longer returns carry too much of the exploration's noise
BOLD = 3  # steps at least, with the critics' mean. Shorter returns would pile up its overestimates
SHORT_GAMMA = 0.98
OPENING = 3  # times shorter than that of `gamma` is the first horizon of a robot that could learn to stand still
GROWTH_STEPS, GROWTH_STAGES = 100_000, 100
WINDOW = 16_000  # steps over which earnings are measured, or more where that is under a life for each environment


class Measured(NamedTuple):
    """What is known of the task. The warm-up tells the first two, and the others are False where they may not apply."""

    steps: int = USUAL_N_STEP  # of a backup
    can_fail: bool = True
    suits_short_horizon: bool | None = False  # None until the episodes can tell
    may_stand_still: bool = False  # as a slow robot can, for fear of falling


def _needs_short_returns(config: Config) -> bool:
    """These read the two ends of a backup as neighbours, or change the goal between them."""
    return bool(config.tracking or config.actor.smoothness or config.replay.hindsight)


def measure(buffer: ReplayBuffer, config: Config) -> Measured:
    """It gives the usual values where the stored steps cannot tell, as with images alone."""
    if _needs_short_returns(config):
        return Measured()
    longest = LONGEST if config.n_step == "auto" else min(config.n_step * config.action_repeat, LONGEST)
    shares = forgetting(buffer, longest)
    forgotten = (max(lag - 1, 1) for lag, share in enumerate(shares, 1) if share >= FORGOTTEN)
    return Measured(next(forgotten, max(len(shares), USUAL_N_STEP)), bool(buffer.terminated.any()))


class Adaptation(Part):
    """All that it sets follows from what was `measured`, the `stage` of the discount's growth, and the `trial`."""

    def __init__(self, trainer: Trainer, demonstrations: Demonstrations) -> None:
        config, self.demonstrations, self.discount = trainer.config, demonstrations, trainer.discount
        self.config, self.learner, self.replay, self.ranks = config, trainer.learner, trainer.replay, trainer.ranks
        self.chooses_rules = "auto" in (config.critic.target_rule, config.actor.reduction)
        self.is_due = self.chooses_rules or "auto" in (config.n_step, config.final_gamma)
        self.measured, self.stage, self.recompile = Measured(), 0, trainer.updater.recompile
        self.may_try = self.chooses_rules and not _needs_short_returns(config)
        self.is_gentle = any(getattr(config, name) is not None for name in EXPLORE_GENTLY)
        self.envs = trainer.spaces.num_envs * self.ranks.size
        self.window = max(WINDOW, LIFE * self.envs)
        self.trial, self.judged_at = Trial(), 0

    def before_sampling(self, step: int) -> None:
        """An actor that is tied to a log cannot learn to stand still, so it gets the final discount at once.

        And a log does not show what untried actions would do, so any of them may fail.
        """
        is_tied = cloning_of(self.learner) is not None
        may_try = self.may_try and not (self.is_gentle or is_tied)
        if self.is_due:
            buffer = self.demonstrations.buffer if is_tied else self.replay.buffer
            steps, can_fail, *_ = self.ranks.on_first(lambda: measure(buffer, self.config))
            self.measured, self.is_due = Measured(steps, can_fail or is_tied), False
            # A horizon is shortened only where a trial may follow. A cost can lie far ahead of its cause.
            if may_try and self.config.final_gamma == "auto" and self.config.cost_limit is None:
                self.measured = Measured(steps, can_fail, None, can_fail and steps > USUAL_N_STEP)
            self._apply()
        stage = GROWTH_STAGES if is_tied else min(step * GROWTH_STAGES // GROWTH_STEPS, GROWTH_STAGES)
        if stage != self.stage and self.config.final_gamma is not None:
            self.stage = stage
            self._apply()
        if self.measured.suits_short_horizon is None and step > horizon.BRIEF * self.envs:  # asking waits for a GPU
            self._judge_horizon()
        if step // self.window > self.judged_at // self.window:
            self.judged_at = step
            if self.measured.suits_short_horizon:
                self._judge_horizon()
            if may_try and (self._opens_cautiously or self._opens_short) and not self.trial.is_lost:
                self._judge_window()

    def _judge_horizon(self) -> None:
        """It is asked again, since early episodes may have been cut, or a better policy may find a way to end them."""
        buffer, before = self.replay.buffer, self.measured.suits_short_horizon

        def suits() -> bool | None:
            if not horizon.can_tell(buffer):
                return before
            return horizon.has_brief_episodes(buffer) and (before or horizon.has_dense_rewards(buffer))

        if (now := self.ranks.on_first(suits)) != before:
            self.measured = self.measured._replace(suits_short_horizon=now)
            self._apply()

    def _judge_window(self) -> None:
        if (
            latest := self.ranks.on_first(lambda: latest_earnings(self.replay.buffer, self.window // self.ranks.size))
        ) is None:
            return
        (earnings, has_failed), was_bold = latest, self.trial.is_bold
        # In brief episodes a long horizon can keep a run from ever learning, and it then earns no less than before.
        self.trial = self.trial.after(earnings, has_failed or self._opens_short, must_gain=self._opens_short)
        if self.trial.is_bold != was_bold:
            self._apply()
            self.recompile()

    def _apply(self) -> None:
        self.replay.set_backup(self.n_step, self.gamma)
        self.discount.fill_(self.gamma)
        self.learner.choose_rules(auto="min" if self.is_cautious else "mean")

    @property
    def n_step(self) -> int:
        config, steps = self.config, max(self.measured.steps, BOLD if self.trial.is_bold else 1)
        measured = max(math.ceil(steps / config.action_repeat), config.min_n_step)
        return measured if config.n_step == "auto" else config.n_step

    @property
    def is_cautious(self) -> bool:
        return self._opens_cautiously and not self.trial.is_bold

    @property
    def _opens_cautiously(self) -> bool:
        """Long backups overestimate little. The lowest critic then only keeps the actor from what it has not tried."""
        return self.measured.can_fail or self.measured.steps <= USUAL_N_STEP

    @property
    def _opens_short(self) -> bool:
        return bool(self.measured.suits_short_horizon) and self.config.final_gamma == "auto"

    @property
    def gamma(self) -> float:
        """A long horizon from the start would teach a robot to stand still, and a short one lets it fall later on."""
        if self._opens_short:
            return self.config.gamma if self.trial.is_bold else min(self.config.gamma, SHORT_GAMMA)
        given, done = self.config.gamma, self.stage / GROWTH_STAGES
        first = given**OPENING if self.measured.may_stand_still and self.config.final_gamma == "auto" else given
        final = given if self.final_gamma is None else self.final_gamma
        return first if final == first or not done else 1 - (1 - first) ** (1 - done) * (1 - final) ** done

    @property
    def final_gamma(self) -> float | None:
        """Where the discount is heading. None where it stays."""
        if (final := self.config.final_gamma) != "auto":
            return final
        if self._opens_short or self.measured.steps < LONGEST:
            return None
        return self.config.gamma ** (USUAL_N_STEP / LONGEST)  # as many backups fit into it as at their usual length

    def metrics(self) -> dict[str, float]:
        logged = {
            "train/gamma": (self.gamma, self.config.final_gamma is not None),
            "train/n_step": (self.n_step, self.config.n_step == "auto"),
            "train/takes_lowest_critic": (int(self.is_cautious), self.chooses_rules),
        }
        if self.trial.windows and not self.trial.is_lost:
            logged["train/earnings"] = (self.trial.windows[-1].mean, True)
        return {name: value for name, (value, adapts) in logged.items() if adapts and not self.is_due}

    def state_dict(self) -> dict[str, Any]:
        own = {"measured": list(self.measured), "is_due": self.is_due, "stage": self.stage, "judged_at": self.judged_at}
        trial = self.trial._asdict() | {"windows": list(map(list, self.trial.windows))}
        return {"adaptation": own | {"trial": trial}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = state["adaptation"]
        self.measured, self.stage = Measured(*state["measured"]), state["stage"]
        self.is_due &= state["is_due"]
        self.judged_at, trial = state["judged_at"], state["trial"]
        if self.may_try:
            self.trial = Trial(**trial | {"windows": [Earnings(*window) for window in trial["windows"]]})
        self._apply()
