"""When a run gives up caution, and when it goes back to it. Only what the run has earned decides."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from supple.features.earnings import Earnings

# Windows before a plateau counts. A robot earns little while it learns to stay up, or to grasp, and then leaps.
PATIENCE, LONG_PATIENCE = 4, 8
DIP_WINDOWS, DIP = 4, 0.25  # leaving a plateau may cost that share of the run's gain so far, for so many windows


class Trial(NamedTuple):
    """Bolder settings are tried once, at the first plateau. They stay unless the run then earns less than it did.

    Attributes:
        windows: The earnings of each window of steps, until the trial is lost.
        is_patient: Whether one of them gave a reason to wait longer.
        began: How many windows there were at the plateau. None before that.
        is_lost: Whether the bolder settings were given up.
    """

    windows: Sequence[Earnings] = ()
    is_patient: bool = False
    began: int | None = None
    is_lost: bool = False

    @property
    def is_bold(self) -> bool:
        return self.began is not None and not self.is_lost

    def after(self, earnings: Earnings, is_patient: bool, must_gain: bool = False) -> Self:
        """With one more window. Settings that `must_gain` are also given up if they have not within `LONG_PATIENCE`."""
        if self.is_lost:
            return self
        windows = [*self.windows, earnings]
        now = self._replace(windows=windows, is_patient=self.is_patient or is_patient)
        if self.began is None:
            is_due = len(windows) >= (LONG_PATIENCE if now.is_patient else PATIENCE)
            return now._replace(began=len(windows)) if is_due and _is_level(windows) else now
        level, latest, tried = _last_quarter(windows[: self.began]), Earnings.over(windows[-2:]), windows[self.began :]
        dip = DIP * max(level.mean - windows[0].mean, 0) if len(tried) <= DIP_WINDOWS else 0
        is_in_vain = must_gain and len(tried) == LONG_PATIENCE and not latest.exceeds(level)
        return now._replace(is_lost=is_in_vain or level.exceeds(latest, by=dip))


def _last_quarter(windows: Sequence[Earnings]) -> Earnings:
    return Earnings.over(windows[-(len(windows) // 4) :])


def _is_level(windows: Sequence[Earnings]) -> bool:
    """Whether twice the steps have brought no clear gain: the last quarter of the run against its second."""
    quarter, half = len(windows) // 4, len(windows) // 2
    return not _last_quarter(windows).exceeds(Earnings.over(windows[half - quarter : half]))
