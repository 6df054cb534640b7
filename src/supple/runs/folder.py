"""A run's folder, which one process at a time may write."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from supple import storage
from supple.errors import FileError
from supple.policy import BEST, KIND, LATEST
from supple.runs.checkpoints import Checkpoints
from supple.runs.names import CONFIG, CSV

CHECKPOINTS = "checkpoints"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # the user's program may change its working directory
        self.checkpoints = Checkpoints(self.path / CHECKPOINTS)
        self._lock = _lock(self.path)

    def is_used(self) -> bool:
        ours = (CONFIG, CSV, CHECKPOINTS, LATEST, BEST)
        return any((self.path / name).exists() for name in ours) or bool(Checkpoints(self.path).manifests())

    def refuse_if_used(self) -> None:
        if self.is_used():
            raise FileError(
                f"{self.path} already holds a run. Go on with it (resume=True, --resume), or choose another folder."
            )

    def refuse_if_not_resumable(self) -> None:
        """A run that died before its first checkpoint starts again, but weights from elsewhere are not written over."""
        if (self.path / LATEST).exists() or Checkpoints(self.path).manifests():
            raise FileError(f"{self.path} holds weights but no run to resume. Choose another folder.")

    def claim(self) -> None:
        """Makes the folder and takes its lock. The system frees the lock when the process dies."""
        if not self._lock.is_locked:
            _acquire(self._lock, self.path)
            with storage.writing(self.path):
                for partial in self.path.glob(f".*{storage.PARTIAL}"):
                    partial.unlink()

    def best_score(self) -> float | None:
        """That of the best policy here. After a crash it may be newer than the checkpoint, and must not be lost."""
        with suppress(FileError, KeyError, TypeError, ValueError):
            return float(storage.load_file(self.path / BEST, KIND)[1]["score"])
        return None

    def release(self) -> None:
        self._lock.release(force=True)


def checkpoints_at(path: Path) -> Checkpoints:
    """Those of a run folder, or of a folder that `Agent.save` wrote."""
    own, inner = Checkpoints(path), Checkpoints(path / CHECKPOINTS)
    return inner if inner.manifests() and not own.manifests() else own


def is_of_a_run(path: Path) -> bool:
    """Whether it is a run's folder, or that run's folder of checkpoints."""
    run = path.parent if path.name == CHECKPOINTS else path
    return (run / CONFIG).is_file() and (run / CSV).is_file()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    lock = _lock(path)
    _acquire(lock, path)
    try:
        yield
    finally:
        lock.release()


def _lock(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / ".lock", timeout=0, thread_local=False)


def _acquire(lock: filelock.BaseFileLock, folder: Path) -> None:
    if folder.is_file():
        raise FileError(f"{folder} is a file, and a run or a checkpoint is a folder. Choose another path.")
    with storage.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise FileError(
                f"{folder} is being written by another process or agent. Close that one, or choose another folder."
            ) from None
