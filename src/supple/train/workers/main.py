"""A worker on the learner's machine: `python -m supple.train.workers.main PIPE PARENT`."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> None:
    """On Linux the kernel sees to it, which also ends a worker that is stopped, or stuck in a simulator's own code."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=watch, daemon=True).start()


def main(descriptor: int, parent: int) -> None:
    die_with(parent)
    os.set_inheritable(descriptor, False)
    from supple.train.workers.collector import Collector  # only now, as importing PyTorch takes seconds

    collector = Collector()
    with Connection(descriptor) as pipe, suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(collector.answer(pipe.recv_bytes()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
