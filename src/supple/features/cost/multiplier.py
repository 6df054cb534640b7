"""The Lagrange multiplier, as a PI controller (Stooke et al. 2020) on its logarithm and on the relative excess."""

import math
from dataclasses import dataclass

AIM = 0.6  # of the limit. The deployed policy does not explore, and so has another cost than the training episodes
PROPORTIONAL = 0.25
UPDATES_TO_GROW = 3000  # by a factor of e, at twice the cost that is aimed at. The actor needs that long to answer
LARGEST_EXCESS = 4.0
LOG_BOUNDS = (-4.0, 6.0)
FEWEST_STEPS, EPISODES = 1000, 2  # over which the cost of a step is averaged


@dataclass
class Multiplier:
    """It goes by measured costs, because the limit is on an undiscounted sum, which no critic holds.

    With many environments episodes end seldom, so it takes the recent cost of a step times an episode's length.
    """

    integral: float = 0.0
    excess: float = 0.0
    recent_cost: float = 0.0  # these two are sums that fade
    recent_steps: float = 0.0

    @property
    def value(self) -> float:
        return math.exp(self.integral + PROPORTIONAL * self.excess)

    def follow(self, cost: float, steps: int, length: float) -> None:
        """Takes the total cost of some steps, and an episode's usual length."""
        kept = math.exp(-steps / max(EPISODES * length, FEWEST_STEPS))
        self.recent_cost, self.recent_steps = kept * self.recent_cost + cost, kept * self.recent_steps + steps

    def adjust(self, limit: float, usual_cost: float, length: float, updates: float) -> None:
        """It moves with the updates, since only they can change the cost."""
        expected, aim = self.recent_cost / max(self.recent_steps, 1) * length, AIM * limit
        self.excess = min((expected - aim) / max(aim, 0.05 * usual_cost), LARGEST_EXCESS)
        moved = self.integral + self.excess * updates / UPDATES_TO_GROW
        self.integral = min(max(moved, LOG_BOUNDS[0]), LOG_BOUNDS[1])
