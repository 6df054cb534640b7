"""Calls in processes of their own. They start afresh, so a user's script needs no `if __name__ == "__main__"`."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import cloudpickle

from supple.errors import SuppleError

Call = Callable[[], None]
_START = (
    "import sys, pickle; sys.path[:] = pickle.load(sys.stdin.buffer); from supple.search.jobs import serve; serve()"
)


def side_by_side(calls: Sequence[Call], jobs: int) -> None:
    """With one job, in this process."""
    if jobs == 1:
        for call in calls:
            call()
        return
    with ExitStack() as stack:
        said = Path(stack.enter_context(tempfile.TemporaryDirectory()), "error")
        running = []
        for share in (calls[first::jobs] for first in range(min(jobs, len(calls)))):
            # Leaving closes its input, which ends it. So does the death of this process.
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", _START, said], stdin=subprocess.PIPE))
            assert process.stdin is not None
            process.stdin.write(pickle.dumps(sys.path) + cloudpickle.dumps(share))
            process.stdin.flush()
            running.append(process)
        while not any(codes := [process.poll() for process in running]) and None in codes:
            time.sleep(0.1)
        if any(codes):
            died = f"A job ended with status {next(filter(None, codes))}. The finished trials are kept: use `resume`."
            raise SuppleError(said.read_text(errors="replace") if said.exists() else died)


def serve() -> None:
    calls = pickle.load(sys.stdin.buffer)
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    try:
        for call in calls:
            call()
    except SuppleError as error:
        Path(sys.argv[1]).write_text(str(error), errors="replace")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
