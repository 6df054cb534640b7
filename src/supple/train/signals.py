"""Signals that ask a run to stop. They set a flag, so that the loop can save at a boundary first."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self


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
