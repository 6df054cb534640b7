"""What looks wrong in a run, in plain words."""

from collections.abc import Iterator

from supple.report.grouping import rounded
from supple.report.reading import Run
from supple.runs.names import EDGE_MASS_WARNING, EVALUATION_RETURN, STEP, TRAINING_RETURN

SATURATION_WARNING = 0.5
SETTLED_AFTER = 100  # updates; a fresh critic spreads its mass evenly


def findings(run: Run) -> Iterator[str]:
    if run.last(STEP) is None:
        yield "It has logged nothing yet."
    elif run.last(TRAINING_RETURN) is None and run.last(EVALUATION_RETURN) is None:
        yield "No episode has ended, so there is no return. If none ever does, give the environment a time limit."
    if (mass := _lately(run, "train/edge_mass")) > EDGE_MASS_WARNING:
        yield (
            f"The critic's support is saturated: {mass:.0%} of its target lies on the edges, so values are cut off. "
            "Set reward_scale to auto, or widen critic.support."
        )
    if skipped := run.last("train/skipped_updates"):
        yield (
            f"Updates were skipped because a loss or gradient was not finite: {skipped:,.0f} so far. A few are normal "
            "under fp16. Otherwise lower the learning rates, or set max_grad_norm."
        )
    if (stuck := _lately(run, "train/action_saturation")) > SATURATION_WARNING:
        yield (
            f"{stuck:.0%} of the actions are stuck at their bounds. Unless the task calls for that, set "
            "normalize_observations, lower actor.lr, or check action_bounds."
        )
    if dropped := run.last("rollout/dropped_steps"):
        yield (
            f"Steps were dropped because the environment gave a NaN, infinite or huge value: {dropped:,.0f} so far. "
            "Check the simulator."
        )
    returns = run.values(EVALUATION_RETURN)
    gain = returns.max() - returns[0] if len(returns) else 0
    # Two evaluations in a row, because a single poor one is often chance.
    if len(returns) >= 5 and gain > 0 and returns[-2:].max() < returns.max() - gain / 2:
        yield (
            f"The return fell from {rounded(returns.max())} at its best to {rounded(returns[-1])}. "
            "To use the best policy, pass --best to eval, play or export."
        )


def _lately(run: Run, metric: str) -> float:
    """The mean over the last tenth of the rows."""
    updates, values = run.series(metric, "train/n_updates")
    values = values[updates >= SETTLED_AFTER]
    return float(values[-max(len(values) // 10, 1) :].mean()) if len(values) else 0.0
