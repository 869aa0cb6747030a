"""All that reaches into uvicorn. pyproject.toml holds the versions that it is tested with."""

import asyncio
import contextlib
import sys
import time
from typing import Any, ClassVar

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ...errors import BadRequest, ServiceError, Unavailable
from ..statuses import error_response
from .borrowed_socket import BorrowedSocket, Lender
from .descriptors import Guests, is_spare
from .direct import EXTENSION, Running, Starter
from .exchange import header_lines
from .framing import MAX_HEAD_BYTES, BodyFraming, Head, body_framing
from .half_close import ProbedTransport
from .matching import Incomplete, Match, RequestMatcher
from .small_reads import SmallReads

_HEAD_SECONDS = 20
_LINGER_SECONDS = 2
_LINE_ENDS = b"\r\n"
_MATCH_SECONDS = 0.1  # a request that takes longer to arrive goes the ordinary way


class _Flow(FlowControl):
    """uvicorn resumes reading whenever a request moves on, however many more are waiting."""

    is_backed_up = False

    def resume_reading(self) -> None:
        if not self.is_backed_up:
            super().resume_reading()


class _FramedProtocol(HttpToolsProtocol):
    """Hands uvicorn one request at a time, and adds the limits that it lacks."""

    flow: _Flow
    _guests: ClassVar[Guests] = Guests()  # descriptors belong to the process

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._unread = b""
        self._head: Head | None = None  # while one is arriving
        self._body: BodyFraming | None = None  # likewise
        self._timer: asyncio.TimerHandle | None = None  # ends the connection
        self.match: Match | None = None  # of the request that the parser has
        self._idle_timer: asyncio.TimerHandle | None = None
        self._idle_since = 0.0
        self._refused = self._client_has_finished = False
        self._usual_headers: object = None  # uvicorn makes a new list whenever the date changes

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        descriptor = transport.get_extra_info("socket").fileno()
        self.flow, self._lender = _Flow(transport), Lender(descriptor)
        self._abort_after(_HEAD_SECONDS)
        if is_spare(descriptor):
            self._guests.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        if self._idle_timer:
            self._idle_timer.cancel()
        self._guests.discard(self)
        self._lender.close()
        self._unread = b""
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._refused:
            self._unread += data
            self._read_on()

    def eof_received(self) -> bool:  # type: ignore[override]
        """Says whether to stay open, for the response to a request that has arrived whole."""
        if self._body or not self.is_busy() or self.scheme != "http":
            return False
        if not self._client_has_finished and not self._is_responding():
            self.transport = ProbedTransport(self.transport)  # type: ignore[assignment]
            if self.cycle:
                self.cycle.transport = self.transport
        self._client_has_finished = True
        return True

    def on_response_complete(self) -> None:
        """Unlike uvicorn's own, this sets no new timer for each request."""
        self.flow.is_backed_up, self._idle_since = False, time.monotonic()
        if not self.transport.is_closing():
            if self.flow.read_paused:
                self.flow.resume_reading()
            if not self._idle_timer:
                self._close_if_idle()
            if self._unread or self._client_has_finished:
                self._read_on()

    def is_busy(self) -> bool:
        return not (self.cycle is None or self.cycle.response_complete or self._refused)

    def make_way(self) -> None:
        if not self._refused:
            self._refuse(_too_many_connections())
        self.transport.close()

    # The parser's callbacks. It is given one head, so it may see no body and no second request.

    def on_message_begin(self) -> None:
        if self._head is None:
            raise BadRequest("The request's lines must end with CRLF.")
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        raise BadRequest("The request's lines must end with CRLF.")

    def on_message_complete(self) -> None:
        pass

    def on_headers_complete(self) -> None:
        version, is_guest = self.parser.get_http_version(), self in self._guests
        if version == "2.0":
            raise BadRequest("This server speaks HTTP/1.1, and not HTTP/2.")
        if is_guest and not self._guests.can_serve_another():
            raise _too_many_connections()
        self._head, self._body = None, body_framing(self.headers)
        self.expect_100_continue &= version == "1.1"
        self._cancel_timer()
        super().on_headers_complete()
        self.cycle.keep_alive &= not is_guest
        extensions: Any = self.scope.setdefault("extensions", {})
        extensions[EXTENSION] = _Connection(self)
        if self._body is None:
            self.end_body()

    def end_body(self) -> None:
        self._body, self.cycle.more_body = None, False
        self.cycle.message_event.set()

    def response_head(self, status: int, headers: bytes, length: int, last: bool) -> bytes:
        if (usual := self.server_state.default_headers) is not self._usual_headers:
            self._usual_headers = usual
            self._usual_lines = b"".join([b"%s: %s\r\n" % header for header in usual])
        end = b"connection: close\r\n\r\n" if last else b"\r\n"
        parts = (STATUS_LINE[status], self._usual_lines, headers, length, end)
        return b"%s%s%scontent-length: %d\r\n%s" % parts

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def borrow(self) -> BorrowedSocket | None:
        transport, usable = self.transport, sys.platform == "linux" and self.scheme == "http"
        if not usable or transport.is_closing() or transport.get_write_buffer_size():
            return None
        if socket := self._lender.lend():
            self.flow.pause_reading()
        return socket

    def resume(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def abort(self) -> None:
        self.transport.abort()

    def _read_on(self) -> None:
        try:
            while self._unread and not self.transport.is_closing():
                if self._body:
                    self._read_body(self._body)
                elif self._head:
                    self._read_head(self._head)
                elif self._unread[0] in _LINE_ENDS:  # some clients add one to a body
                    self._unread = self._unread.lstrip(_LINE_ENDS)
                elif self.is_busy() or not self._begin_request():
                    break
        except ServiceError as error:
            self._refuse(error)
        except httptools.HttpParserError as error:
            cause = error.__context__ if isinstance(error.__context__, ServiceError) else None
            self._refuse(cause or BadRequest(f"The request is not valid HTTP/1.1: {error}."))
        except Exception:
            self.abort()
            raise
        if self._client_has_finished and (self._body or not self.is_busy()):
            self.transport.close()
        elif len(self._unread) > MAX_HEAD_BYTES and self.is_busy():
            self.flow.is_backed_up = True
            self.flow.pause_reading()

    def _begin_request(self) -> bool:
        """Says whether the parser gets it now."""
        self._head, self.parser = Head(), httptools.HttpRequestParser(self)
        return True

    def _read_head(self, head: Head) -> None:
        with contextlib.suppress(httptools.HttpParserUpgrade):  # an offer, which may be ignored
            self.parser.feed_data(self._take(head.take(self._unread)))
        if self._head and self._timer is None:
            self._abort_after(_HEAD_SECONDS)

    def _read_body(self, body: BodyFraming) -> None:
        count, content = body.take(self._unread)
        self._take(count)
        if content:
            super().on_body(content)
        if body.complete:
            self.end_body()

    def _take(self, count: int) -> bytes:
        data, self._unread = self._unread[:count], self._unread[count:]
        return data

    def _refuse(self, error: ServiceError) -> None:
        """Reads on for a moment, since a close with data unread would reset the connection."""
        has_response = self._body is not None and self.cycle.response_started
        if self.is_busy():
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self._refused, self._unread, self._body = True, b"", None
        if not has_response:
            status, headers, body = error_response(error)
            self.write(self.response_head(status, header_lines(headers), len(body), True) + body)
        self.flow.is_backed_up = False
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self.flow.resume_reading()
        self._abort_after(_LINGER_SECONDS)

    def _is_responding(self) -> bool:
        return bool(self.cycle) and self.cycle.response_started and not self.cycle.response_complete

    def _close_if_idle(self) -> None:
        self._idle_timer = None
        if (left := self._idle_since + self.timeout_keep_alive - time.monotonic()) > 0:
            self._idle_timer = self.loop.call_later(left, self._close_if_idle)
        elif not (self.is_busy() or self._head or self._unread):
            self.transport.close()

    def _abort_after(self, seconds: float) -> None:
        self._cancel_timer()
        self._timer = self.loop.call_later(seconds, self.transport.abort)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


class DirectProtocol(_FramedProtocol):
    """Keeps fast-path requests from the parser, and is their `direct.Wire`."""

    _fast_path: ClassVar[Starter]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._fast_request: Running | None = None  # while one is running
        self._patience: asyncio.TimerHandle | None = None  # while part of one has arrived
        self._waiting_since = 0.0
        self._has_small_reads = self._stopping = False

    @classmethod
    def taking(cls, fast_path: Starter) -> type["DirectProtocol"]:
        return type(cls.__name__, (cls,), {"_fast_path": fast_path})

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._matcher = None if self in self._guests else RequestMatcher()

    def is_busy(self) -> bool:
        return self._fast_request is not None or _FramedProtocol.is_busy(self)

    def is_between_requests(self) -> bool:
        return not (self._unread or self._head or self._body)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        request, self._fast_request = self._fast_request, None
        super().connection_lost(exc)
        if request:
            request.leave(self)

    def shutdown(self) -> None:
        self._stopping = True
        if self._patience:
            self._parse_after_all()
        if not self._fast_request:
            super().shutdown()

    def end_response(self, last: bool) -> None:
        if last or self._stopping:
            self.transport.close()
        self._fast_request = None
        self.on_response_complete()

    def _begin_request(self) -> bool:
        data, match = self._unread, None
        try:
            if self._matcher and not self.flow.write_paused:
                match = self._matcher.match(data)
            if match and len(data) < match.total_bytes and self._must_wait(match, len(data)):
                raise Incomplete
        except Incomplete:
            if not self._patience:
                self._patience = self.loop.call_later(_MATCH_SECONDS, self._parse_after_all)
                self._waiting_since = time.perf_counter()
            return False
        since = 0.0
        if self._patience:
            since = self._waiting_since
            self._stop_waiting()
        if match:
            values = memoryview(data)[len(match.raw) : match.total_bytes]
            self._fast_request = self._fast_path.start(match, values, self, since)
            if self._fast_request:
                if self._timer:
                    self._cancel_timer()
                self._unread = data[match.total_bytes :]
                if len(data) < match.total_bytes and not self._has_small_reads:
                    self._has_small_reads = True
                    self.loop.call_soon(SmallReads.install, self.transport, self)
                return False
        self.match = match
        return super()._begin_request()

    def _must_wait(self, match: Match, arrived_bytes: int) -> bool:
        return arrived_bytes < match.enough_bytes and self._fast_path.knows(match)

    def _parse_after_all(self) -> None:
        self._stop_waiting()
        self.match = None
        super()._begin_request()
        self._read_on()

    def _stop_waiting(self) -> None:
        if self._patience:
            self._patience.cancel()
            self._patience = None


class _Connection:
    """One request's `direct.Connection`."""

    def __init__(self, protocol: _FramedProtocol) -> None:
        self._protocol = protocol
        self._cycle = protocol.cycle
        self.match = protocol.match

    def has_news(self) -> bool:
        return self._cycle.message_event.is_set()

    def is_last(self) -> bool:
        return not self._cycle.keep_alive

    def is_lost(self) -> bool:
        return self._protocol.transport.is_closing()

    def borrow(self) -> BorrowedSocket | None:
        return self._protocol.borrow()

    def take_buffered_body(self) -> bytes:
        body, self._cycle.body = bytes(self._cycle.body), type(self._cycle.body)()
        self._cycle.message_event.clear()
        return body

    def body_was_read(self) -> None:
        self._protocol.end_body()
        self._cycle.message_event.clear()
        self._protocol.resume()

    def response_was_sent(self, count: int) -> None:
        self._cycle.expected_content_length -= count
        self._protocol.resume()

    def abort(self) -> None:
        self._cycle.disconnected = True
        self._protocol.transport.abort()


def _too_many_connections() -> Unavailable:
    message = "The server has too many connections open; try again shortly."
    return Unavailable(message, refusal="queue_full")
