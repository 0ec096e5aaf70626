"""Keeps a connection from the children that this process forks, as one of them would keep it open after its death."""

import os
import socket

_sockets: set[socket.socket] = set()
_forks = 0


def forks_so_far() -> int:
    """Return a count that has changed if a child may have inherited a socket before `keep_from_children`."""
    return _forks


def keep_from_children(private: socket.socket) -> None:
    _sockets.difference_update([each for each in _sockets.copy() if each.fileno() < 0])
    _sockets.add(private)


def _count_fork() -> None:
    global _forks
    _forks += 1


def _drop_sockets() -> None:
    """Point each descriptor at the null device. One that was closed could be reused, and then closed a second time."""
    while _sockets:
        if (descriptor := _sockets.pop().fileno()) >= 0:
            null = os.open(os.devnull, os.O_RDWR)
            os.dup2(null, descriptor, inheritable=False)
            os.close(null)


os.register_at_fork(before=_count_fork, after_in_parent=_count_fork, after_in_child=_drop_sockets)
