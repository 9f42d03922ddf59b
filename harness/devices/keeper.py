"""The keeper: the process between pytest and its worker.

It imports torch once and forks each worker, so replacing one takes milliseconds. It runs none of the user's code and
never opens a device, so it is always free to notice that pytest has gone, and to kill a worker that is stuck in C code.
"""

import contextlib
import importlib
import os
import select
import signal
import socket
import sys

from harness.devices import serve, wire


def main(descriptor: int) -> None:
    """Answer each set of descriptors from pytest with a new worker's pid, and later with its exit status."""
    control, owner = socket.socket(fileno=descriptor), os.getppid()
    control.set_inheritable(False)
    for module in ("torch", "numpy", "harness.devices.pickling"):
        importlib.import_module(module)
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: control.shutdown(socket.SHUT_RD))  # As if pytest had gone.
    worker = None
    with contextlib.suppress(EOFError, ConnectionError):
        while os.getppid() == owner:  # A fork of pytest can keep the socket open after pytest itself has died.
            ready = select.select([control, woken], [], [], 1.0)[0]
            if woken in ready:
                woken.recv(4096)
            if worker is not None and (ended := os.waitpid(worker, os.WNOHANG))[0]:
                kill_group(worker)  # Whatever the worker started.
                worker = None
                wire.send(control, os.waitstatus_to_exitcode(ended[1]))
            if control in ready:
                _, descriptors = wire.receive(control)
                worker = os.fork()
                if not worker:
                    _become_worker(descriptors, [control, woken, wake])
                os.setpgid(worker, worker)
                for received in descriptors:
                    os.close(received)
                wire.send(control, worker)
    if worker is not None:
        kill_group(worker)
        os.waitpid(worker, 0)
    os._exit(0)


def _become_worker(descriptors: list[int], keepers_own: list[socket.socket]) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for end in keepers_own:
        end.close()
    serve.serve(*descriptors)
    sys.exit()


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
        os.killpg(leader, signal.SIGKILL)
