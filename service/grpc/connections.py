"""The TCP connections under grpcio's calls.

grpcio says nothing of a message until all of it has arrived, or left. Only the kernel's count of a
connection's bytes tells an idle peer from a slow one, and both from one that is filling the memory.
"""

import contextlib
import functools
import ipaddress
import os
import select
import socket
import stat
import struct
import sys
import urllib.parse
from collections.abc import Iterator

Address = tuple[str, int]

_COUNTS = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received, in Linux's tcp_info


class Connection:
    def __init__(self, duplicate: socket.socket | None) -> None:
        self.calls = 0
        self._socket = duplicate  # None if it could not be found

    @property
    def is_counted(self) -> bool:
        return self._socket is not None

    def sent(self) -> int:
        return self._counts()[0]

    def received(self) -> int:
        return self._counts()[1]

    def is_writable(self) -> bool:
        if self._socket is None:
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLOUT)
        return bool(poll.poll(0))

    def abort(self) -> None:
        """grpcio cannot end one call whose response is stuck, since the status queues behind it."""
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def release(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _counts(self) -> tuple[int, ...]:
        if self._socket is None:
            return 0, 0
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _COUNTS.size)
        return _COUNTS.unpack(info.ljust(_COUNTS.size, b"\0"))


class Connections:
    """Finds each among the process's descriptors, and keeps a duplicate while it has calls."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._in_use: dict[str, Connection] = {}
        self._peers: dict[int, Address | None] = {}  # of every socket, by inode
        self._places: dict[Address, tuple[int, int]] = {}  # the descriptor and inode of ours

    @contextlib.contextmanager
    def using(self, peer: str) -> Iterator[Connection]:
        """`peer` is as grpcio writes it, such as ipv6:%5B::1%5D:50000."""
        if (connection := self._in_use.get(peer)) is None:
            connection = self._in_use[peer] = Connection(self._find(peer))
        connection.calls += 1
        try:
            yield connection
        finally:
            connection.calls -= 1
            if not connection.calls:
                self._in_use.pop(peer).release()

    def _find(self, peer: str) -> socket.socket | None:
        if sys.platform != "linux" or not peer:  # a call that has ended has no peer
            return None
        host, _, port = urllib.parse.unquote(peer).partition(":")[2].rpartition(":")
        address = _address(host.strip("[]"), int(port))
        if found := self._duplicate(address):
            return found
        with contextlib.suppress(OSError):  # at the limit of open files
            self._survey()
        return self._duplicate(address)

    def _duplicate(self, address: Address) -> socket.socket | None:
        return _duplicate(*self._places[address]) if address in self._places else None

    def _survey(self) -> None:
        known, self._peers, self._places = self._peers, {}, {}
        for descriptor, inode in _sockets():
            peer = known[inode] if inode in known else self._peer_of(descriptor, inode)
            self._peers[inode] = peer
            if peer and peer not in self._places:
                self._places[peer] = descriptor, inode

    def _peer_of(self, descriptor: int, inode: int) -> Address | None:
        if found := _duplicate(descriptor, inode):
            with found, contextlib.suppress(OSError):  # a listener has no peer
                is_tcp = found.family in (socket.AF_INET, socket.AF_INET6)
                if is_tcp and found.getsockname()[1] == self._port:
                    return _address(*found.getpeername()[:2])
        return None


def _sockets() -> Iterator[tuple[int, int]]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # closed meanwhile
            if stat.S_ISSOCK((about := os.fstat(descriptor)).st_mode):
                yield descriptor, about.st_ino


def _duplicate(descriptor: int, inode: int) -> socket.socket | None:
    """None if the number has gone to another file since."""
    with contextlib.suppress(OSError):
        if os.fstat(descriptor).st_ino == inode:
            copy = os.dup(descriptor)
            if os.fstat(copy).st_ino == inode:
                return socket.socket(fileno=copy)
            os.close(copy)
    return None


@functools.lru_cache(maxsize=1024)
def _address(host: str, port: int) -> Address:
    parsed = ipaddress.ip_address(host.partition("%")[0])
    return str(getattr(parsed, "ipv4_mapped", None) or parsed), port
