"""One request and its response, over any ASGI server."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import orjson
from starlette.types import Message, Receive, Scope, Send

from ...errors import Disconnected
from ...inference.pace import Pace
from ...runtime import Runtime
from ...telemetry.records import Record, server_timing
from ..statuses import ErrorResponse
from .body import Body
from .direct import EXTENSION, Connection
from .upload import DIRECT_BYTES, Upload

SCOPE_KEY = "fusedserve.exchange"

_COPIED_PIECE_BYTES = 256 * 1024
_DISCARD_PATIENCE = 3
# Headers that may take several lines.
_LISTS = frozenset(["accept", "connection", "content-encoding", "tracestate"])


class Response(NamedTuple):
    """A successful inference, as its route has encoded it."""

    headers: dict[str, str]
    parts: Sequence[bytes | memoryview]
    verification: dict[str, Any] | None
    echoed_id: bytes = b""  # the /v2 `id` in its first part


def header_lines(headers: Mapping[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


def _read_headers(lines: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in lines:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers and name in _LISTS else value
    return headers


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, runtime: Runtime) -> None:
        self.scope = scope
        self.headers = _read_headers(scope["headers"])
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        self.record = Record(scope["method"], path, self.headers.get("x-request-id", ""))
        self.record.traceparent = self.headers.get("traceparent", "")
        self.record.tracestate = self.headers.get("tracestate", "")
        self.authorised = False
        self._last_on_connection = False
        self._send = send
        self._runtime, settings = runtime, runtime.settings
        # Taken out of the scope, to which it refers: a cycle would keep buffers until a collection.
        self._connection: Connection | None = (scope.get("extensions") or {}).pop(EXTENSION, None)
        self.match = self._connection and self._connection.match
        self._pace = Pace(settings.transfer_timeout, settings.min_transfer_rate)
        self.upload = Upload(receive, self._connection, self._content_length(), self._pace)

    def body(self) -> Body:
        encoding = self.headers.get("content-encoding", "")
        return Body(self.upload, encoding, self._runtime.settings.max_body_bytes)

    async def send(self, message: Message) -> None:
        """The ASGI `send`, with the headers that every response carries."""
        if message["type"] == "http.response.start":
            self.record.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.record.id.encode())]
            if self.record.revision:
                message["headers"].append((b"x-model-revision", self.record.revision.encode()))
            # A client that was never asked for its body may or may not go on to send it.
            unasked = "expect" in self.headers and not (self.upload.started or self.upload.complete)
            # Older uvicorns close without saying so.
            is_last = self._last_on_connection or (self._connection and self._connection.is_last())
            if is_last or unasked or self._runtime.is_stopping:
                message["headers"].append((b"connection", b"close"))
        elif self.scope["method"] != "HEAD":
            self.record.sent += len(message.get("body", b""))
        await self._send(message)

    async def respond(self, response: Response) -> None:
        """Send a 200. Once this returns, the transport no longer refers to its parts."""
        headers, parts = (
            response.headers | {"server-timing": server_timing(self.record).decode()},
            response.parts,
        )
        if response.verification:
            headers["x-verification"] = orjson.dumps(response.verification).decode()
        size = sum(map(len, parts))
        self._pace.restart()
        try:
            if size <= DIRECT_BYTES:
                async with asyncio.timeout(self._pace.left()):
                    await self._start(200, headers, size)
                    await self._send_body(b"".join(parts), more=False)
            else:
                await self._send_large(headers, parts, size)
        except OSError:  # which includes TimeoutError
            self.abort()
            raise Disconnected from None
        self.record.lap("send")

    async def refuse(self, error: ErrorResponse, may_linger: bool) -> None:
        upload = self.upload
        # A connection that stays open passes over a small body by itself.
        small = upload.length is not None and upload.length <= DIRECT_BYTES
        self._last_on_connection = not (upload.complete or (small and self._stays_open()))
        self._last_on_connection |= error.status == 408
        lingers = self._last_on_connection and may_linger and error.status != 408
        await self._start(error.status, error.headers, len(error.body))
        await self._send_body(error.body, more=lingers)
        if (
            lingers
        ):  # closing now would reset the connection, and the client would lose the response
            await upload.discard(_DISCARD_PATIENCE)
            upload.close()
            await self._send_body(b"", more=False)

    def abort(self) -> None:
        self.upload.close()
        if self._connection:
            self._connection.abort()

    async def _send_large(
        self, headers: Mapping[str, str], parts: Sequence[bytes | memoryview], size: int
    ) -> None:
        async with asyncio.timeout(self._pace.left()):
            await self._start(200, headers, size)
        for part in [memoryview(part) for part in parts]:
            while part:
                if len(part) > DIRECT_BYTES and await self._send_directly(part):
                    break
                if self._connection and self._connection.is_lost():
                    raise ConnectionResetError
                # A copy, because a transport may keep what it is given.
                piece, part = bytes(part[:_COPIED_PIECE_BYTES]), part[_COPIED_PIECE_BYTES:]
                async with asyncio.timeout(self._pace.left()):
                    await self._send_body(piece, more=True)
                self._pace.moved(len(piece))
                await asyncio.sleep(0)  # lets the transport write, and other requests run
        async with asyncio.timeout(self._pace.left()):
            await self._send_body(b"", more=False)

    async def _send_directly(self, part: memoryview) -> bool:
        await asyncio.sleep(0)  # the transport writes what it holds at the end of this turn
        socket = self._connection.borrow() if self._connection else None
        if socket is None or self._connection is None:
            return False
        try:
            await socket.send(part, self._pace)
        finally:
            socket.close()
        self._connection.response_was_sent(len(part))
        self.record.sent += len(part)
        return True

    async def _start(self, status: int, headers: Mapping[str, str], size: int) -> None:
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        raw.append((b"content-length", b"%d" % size))
        await self.send({"type": "http.response.start", "status": status, "headers": raw})

    async def _send_body(self, body: bytes, more: bool) -> None:
        await self.send({"type": "http.response.body", "body": body, "more_body": more})

    def _stays_open(self) -> bool:
        closes = "close" in self.headers.get("connection", "").lower() or "expect" in self.headers
        return not (closes or self.scope.get("http_version") == "1.0" or self._runtime.is_stopping)

    def _content_length(self) -> int | None:
        if "transfer-encoding" in self.headers:
            return None
        length = self.headers.get("content-length", "")
        if length.isdecimal():
            return int(length)
        return 0 if self.scope.get("http_version", "1.1").startswith("1") else None
