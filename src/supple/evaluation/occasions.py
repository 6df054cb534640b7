"""When to evaluate. It goes by steps and returns alone, so the same seed evaluates at the same steps on any machine."""

import math
from collections.abc import Mapping
from typing import Any

from supple.config import Config
from supple.evaluation.score import Verdict
from supple.evaluation.selector import Selector

LEAST_INTERVAL, VECTOR_STEPS = 10_000, 1000
# Steps that evaluations may take for each training step: while a new best is likely, and otherwise.
SHARE_AT_A_RECORD, SHARE_ANYWAY = 0.03, 0.01


def usual_interval(envs: int) -> int:
    return max(LEAST_INTERVAL, VECTOR_STEPS * envs)


def usual_timing(config: Config, envs: int, is_in_a_copy: bool) -> int | str:
    """`auto` where training returns tell how an evaluation would go, and the simulator is most of the work."""
    return (
        "auto" if is_in_a_copy and config.cost_limit is None and config.updates_per_step < 1 else usual_interval(envs)
    )


class Occasions:
    """An occasion comes every `interval` steps. With `eval_every="auto"`, the training episodes may let it pass."""

    def __init__(self, config: Config, envs: int, selector: Selector) -> None:
        self.config, self.selector = config, selector
        self.interval = usual_interval(envs) if config.eval_every == "auto" else config.eval_every or 0
        self.spent = 0.0  # steps of evaluation
        self.record: float | None = None  # the highest training score at an evaluation
        self.lead = 0.0  # of the last evaluation over the training episodes, which explore and are older

    def is_needed(self, step: int, goal: int) -> bool:
        """At an occasion. `goal` is where this call of `learn` ends."""
        training = self.selector.training_score
        if self.config.eval_every != "auto" or self._may_stop():
            return True
        if goal - step < self.interval and goal != self.config.steps:  # so that `learn` returns with a recent score
            return True
        is_record = training is None or self.record is None or training.mean > self.record
        return self.spent <= step * (SHARE_AT_A_RECORD if is_record else SHARE_ANYWAY)

    def _may_stop(self) -> bool:
        """Once an evaluated episode has met the target, or the best training episode might have."""
        if (evidence := self.selector.evidence) is None:
            return False
        best = max(self.selector.recent, default=math.inf)
        return evidence.worst is not None or not best + self.lead < evidence.target

    def note(self, verdict: Verdict) -> None:
        lengths, training = verdict.evaluation.lengths, self.selector.training_score
        self.spent += sum(lengths) / len(lengths) * verdict.score.episodes
        if training is not None and math.isfinite(lead := verdict.score.mean - training.mean):
            self.lead = max(lead, 0.0)
            self.record = training.mean if self.record is None else max(self.record, training.mean)

    _SAVED = ("spent", "record", "lead")

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._SAVED}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self._SAVED})
