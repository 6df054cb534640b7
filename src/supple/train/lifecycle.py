"""How a call of `learn` begins, and the one way in which it ends: at its goal, stopped, by a signal or by an error."""

from collections.abc import Iterator
from contextlib import contextmanager

from supple.collect.source import Demand
from supple.errors import warn
from supple.train.callbacks import LearnEvent
from supple.train.progress import ProgressBar
from supple.train.saving import Saver
from supple.train.state import TrainingState


@contextmanager
def learning(state: TrainingState, saver: Saver, goal: int) -> Iterator[ProgressBar]:
    """Around the loop. A signal that arrived is raised last, once the run is saved."""
    shown = state.config.progress if state.ranks.is_first else False
    with (
        state.stop.listening(can_save=saver.folder is not None),
        ProgressBar(shown, state.source.clock.now, goal) as bar,
    ):
        _begin(state, saver, goal)
        try:
            yield bar
        except Exception as error:
            _end_by_error(state, saver, error)
            raise
        _end(state, saver, goal, bar)


def _begin(state: TrainingState, saver: Saver, goal: int) -> None:
    source, callbacks = state.source, state.callbacks
    state.logger.restart_timer()
    with state.ranks.all_or_none():
        source.start(Demand(goal, callbacks.wants("on_step"), state.stop.has_signal))
        source.clock.surplus = 0
        if source.clock.now < goal:
            state.manual.expected = None
        for name, _ in callbacks.unclaimed:
            warn(f"The run was saved with a callback {name}, and goes on without it. Pass it in `callbacks`.")
        callbacks.call("on_start", LearnEvent(goal))
    if saver.folder is not None and not state.ranks.on_first(saver.folder.checkpoints.manifests):
        saver.save()


def _end(state: TrainingState, saver: Saver, goal: int, bar: ProgressBar) -> None:
    """After a signal the run is only saved, so that it goes on as if nothing had happened."""
    clock = state.source.clock
    if clock.now >= goal or state.stop.is_agreed:
        clock.surplus = max(clock.now - goal, 0)
        with state.ranks.all_or_none():
            state.callbacks.call("on_end", LearnEvent(goal))
        state.logger.log_remainder()
    state.logger.show(bar)
    state.logger.read_timer()
    saver.save_at_the_end()


def _end_by_error(state: TrainingState, saver: Saver, error: Exception) -> None:
    """For the user's environments and callbacks, whose own error is the one to report."""
    if saver.folder is not None and state.ranks.is_in_step(error) and not state.trainer.is_skipping():
        try:
            saver.save()
        except Exception as second:
            error.add_note(f"supple could not save the run either, so its last checkpoint stays: {second!r}")
