"""The learner's side of a helper process."""

import math
import pickle
import weakref
from typing import Any

from supple.envs.parallel.packing import pack
from supple.errors import EnvError, SettingError
from supple.system.failure import Failure
from supple.system.process import ONE_THREAD, Process, linger

SETTLING_SECONDS = 2.0  # for the answer to a call that was abandoned


class LostError(EnvError):
    """A helper has died or hangs. The text goes on from "The process"."""


class Helper:
    """It answers one call at a time. It outlives its process, which is started by the first call after a loss."""

    def __init__(self) -> None:
        self.process: Process | None = None
        self.life = 0  # the number of processes that have ended
        self.awake_seconds = 0.0  # for which both sides poll before they sleep
        self.owes_answer = self.is_amid_message = False

    def send(self, key: int, name: str, *arguments: Any) -> None:
        """Calls a method of the `Share` with that key."""
        message = pack((key, name, arguments, self.awake_seconds))
        if self.owes_answer or self.is_amid_message:
            self.settle(SETTLING_SECONDS)
        process = self.process or self._start()
        self.is_amid_message = True
        process.send(message)
        self.owes_answer, self.is_amid_message = True, False

    def _start(self) -> Process:
        try:
            self.process = Process("supple.envs.parallel.server:serve", ONE_THREAD)
        except OSError as error:
            raise SettingError(f"A process cannot be started ({error}). Lower `parallel`.") from error
        self._end = weakref.finalize(self, self.process.close)
        return self.process

    @property
    def is_ready(self) -> bool:
        return self.process is not None and not self.owes_answer

    def has_answer(self) -> bool:
        return self.process is None or self.process.wait(0)

    def receive(self, place: str, seconds: float = math.inf) -> Any:
        """The answer. It raises `LostError`, or the call's own error with a note that names the `place`."""
        answer = pickle.loads(self._read(seconds))
        if type(answer) is Failure:
            raise answer.as_error(place)
        return answer

    def _read(self, seconds: float) -> bytes:
        process = self.process
        assert process is not None
        if not (linger(process.is_readable, self.awake_seconds) or process.wait(seconds)):
            self.end()
            raise LostError(f"gave no answer in {seconds:g} s. If it is only slow, raise `worker_timeout`.")
        self.is_amid_message = True
        try:
            message = process.receive()
        except ChildProcessError as error:
            self.end()
            raise LostError(f"died ({error}). What it printed may say why.") from None
        self.owes_answer = self.is_amid_message = False
        return message

    def settle(self, seconds: float) -> None:
        """Drops the answer to a call that was abandoned. It raises `LostError` where none comes."""
        if self.is_amid_message or (self.owes_answer and self.process and not self.process.wait(seconds)):
            self.end()
            raise LostError("was still busy with a step that was abandoned.")
        if self.owes_answer:
            self._read(0)

    def end(self) -> None:
        if self.process is not None:
            self._end()
            self.process, self.life = None, self.life + 1
        self.owes_answer = self.is_amid_message = False
