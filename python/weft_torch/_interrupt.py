"""Notices Ctrl-C while the main thread is blocked outside Python.

Python runs a signal's handler only when the main thread comes back, but it writes the
signal's number to the wakeup descriptor at once. A thread here reads that.
"""

import functools
import os
import signal
import socket
import struct
import sys
import threading
import time

from ._extension import extension

# Seconds that a call gets to end by itself, which leaves its group usable.
_GRACE_PERIOD = 0.5

_SO_TIMESTAMP = 0x400 if sys.platform == "darwin" else 29
_TIMEVAL = struct.Struct("li")


def watch() -> None:
    """Lets calls block in the library, unless an event loop has the wakeup descriptor."""
    if threading.current_thread() is not threading.main_thread():
        return
    module = extension()
    ours = _wakeup_socket().fileno()
    previous = signal.set_wakeup_fd(ours, warn_on_full_buffer=False)
    free = previous in (-1, ours)
    if not free:
        signal.set_wakeup_fd(previous)
    module.allow_blocking(free)


@functools.cache
def _wakeup_socket() -> socket.socket:
    reader, writer = socket.socketpair(type=socket.SOCK_DGRAM)
    writer.setblocking(False)
    reader.setblocking(True)
    # The kernel's time tells a call that the signal found from one made in answer to it.
    reader.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
    threading.Thread(target=_listen, args=(reader,), name="weft Ctrl-C", daemon=True).start()
    os.register_at_fork(after_in_child=lambda: _release(writer))
    return writer


def _release(writer: socket.socket) -> None:
    """Keeps a child's signals from being taken for its parent's."""
    previous = signal.set_wakeup_fd(-1)
    if previous != writer.fileno():
        signal.set_wakeup_fd(previous)


def _listen(reader: socket.socket) -> None:
    while True:
        number, stamps, _, _ = reader.recvmsg(1, 64)
        # A handler of the program's own may mean to carry on.
        if number[0] != signal.SIGINT or signal.getsignal(number[0]) != signal.default_int_handler:
            continue
        seconds, micros = _TIMEVAL.unpack_from(stamps[0][2]) if stamps else (time.time(), 0)
        extension().watch_main_thread()
        time.sleep(_GRACE_PERIOD)
        extension().interrupt(seconds + micros / 1e6)
