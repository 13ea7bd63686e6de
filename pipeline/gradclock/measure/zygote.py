"""The process that workers fork from. It imports torch once, and never runs a tensor operation.

When its socket closes, for whatever reason the coordinator ended, it kills every worker.
"""

import ctypes
import faulthandler
import gc
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1


def _kill(pid: int) -> int:
    """End a worker and whatever it started, and return how it ended."""
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _become_worker(descriptor: int) -> None:
    from gradclock.measure.worker import serve

    try:
        os.setpgid(0, 0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        faulthandler.enable()
        os.set_inheritable(descriptor, False)
        serve(Connection(descriptor))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main(descriptor: int) -> None:
    import gradclock.measure.worker  # noqa: F401
    from gradclock import torch_private

    torch_private.preload()
    gc.freeze()
    control = socket.socket(fileno=descriptor)
    workers: set[int] = set()
    try:
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, 64, 1)
            if not message:
                return
            if descriptors:
                if (answer := os.fork()) == 0:
                    control.close()
                    _become_worker(descriptors[0])
                os.close(descriptors[0])
                workers.add(answer)
            else:
                workers.discard(int(message))
                answer = _kill(int(message))
            control.sendall(str(answer).encode())
    finally:
        for pid in workers:
            _kill(pid)
        os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
