"""What the app may ask of a connection beyond ASGI, where the server offers it."""

from typing import Protocol

from .borrowed_socket import BorrowedSocket
from .matching import Match

EXTENSION = "fusedserve.direct"


class Wire(Protocol):
    """The connection of a request on the fast path."""

    def response_head(self, status: int, headers: bytes, length: int, last: bool) -> bytes:
        """`headers` are whole lines, and `last` says that the connection closes afterwards."""

    def write(self, data: bytes) -> None: ...

    def end_response(self, last: bool) -> None: ...

    def borrow(self) -> BorrowedSocket | None:
        """Stop the transport and lend its socket, unless it is encrypted or still writing."""

    def resume(self) -> None:
        """The borrower has returned the socket."""

    def abort(self) -> None: ...


class Running(Protocol):
    """What serves a request on the fast path."""

    def leave(self, wire: Wire) -> None:
        """That client has gone."""


class Starter(Protocol):
    """The fast path."""

    def knows(self, match: Match) -> bool: ...

    def start(self, match: Match, values: memoryview, wire: Wire, since: float) -> Running | None:
        """Takes the values that have arrived, and when the request began to. None declines."""


class Connection(Protocol):
    """What a server may offer under `scope["extensions"][EXTENSION]`."""

    match: Match | None  # if others like this request could take the fast path

    def has_news(self) -> bool:
        """Whether the ASGI `receive` would return at once."""

    def is_last(self) -> bool:
        """Whether the connection closes after this response."""

    def is_lost(self) -> bool:
        """Whether the ASGI `send` would silently drop what it is given."""

    def borrow(self) -> BorrowedSocket | None:
        """Like `Wire.borrow`."""

    def take_buffered_body(self) -> bytes:
        """With the socket borrowed: the body that was parsed, but not yet received."""

    def body_was_read(self) -> None:
        """The borrower has read the rest of the request's body, and returns the socket."""

    def response_was_sent(self, count: int) -> None:
        """The borrower has written `count` bytes of the response, and returns the socket."""

    def abort(self) -> None: ...
