"""What asks a run to stop: a callback, a score or a signal. Each sets a flag, so that the loop ends at a boundary."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

from supple.distributed import Ranks


class Stop:
    def __init__(self, ranks: Ranks, at_return: float | None) -> None:
        self.ranks, self.at_return = ranks, at_return
        self.is_asked = self.is_agreed = False  # by this rank, and by all
        self.signals = StopSignals(can_save=False)

    def listening(self, can_save: bool) -> "StopSignals":
        """Around a call of `learn`."""
        self.is_asked = self.is_agreed = False
        self.signals = StopSignals(can_save, ignores_repeats=self.ranks.size > 1)
        return self.signals

    def ask(self) -> None:
        self.is_asked = True
        self.is_agreed |= self.ranks.size == 1

    def ask_if_enough(self, score: float | None) -> None:
        if score is not None and self.at_return is not None and score >= self.at_return:
            self.ask()

    def has_signal(self) -> bool:
        return self.signals.received is not None

    def is_due(self) -> bool:
        """Several ranks agree on it here, and on any error that one of them holds."""
        if self.ranks.size > 1:
            is_asked, number = self.ranks.agree(self.is_asked, self.signals.received or 0)
            self.is_agreed, self.signals.received = bool(is_asked), number or self.signals.received
            return bool(is_asked or number)
        return self.is_agreed or self.signals.received is not None


class StopSignals:
    """With nowhere to save, only Ctrl-C is deferred, which keeps the agent usable.

    A rank may get one signal twice, from the scheduler and from `torchrun`. So there `ignores_repeats`.
    """

    def __init__(self, can_save: bool, ignores_repeats: bool = False) -> None:
        self.ignores_repeats = ignores_repeats
        names = ("SIGINT", "SIGTERM", "SIGUSR1") if can_save else ("SIGINT",)
        is_main = threading.current_thread() is threading.main_thread()
        self.numbers = [getattr(signal, name) for name in names if is_main and hasattr(signal, name)]
        self.received: int | None = None
        self.previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        # A handler that was set outside Python reads as None, and could not be put back.
        self.previous = {n: signal.signal(n, self._handle) for n in self.numbers if signal.getsignal(n) is not None}
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)
        if error_type is None and self.received is not None:
            raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + self.received)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received is None or self.ignores_repeats:
            self.received = self.received or number
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            os._exit(128 + number)
