"""One line per event, written by a thread so that a slow reader of stderr stalls no request."""

import collections
import contextlib
import datetime
import functools
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii
from typing import Any, NamedTuple

log = logging.getLogger("fusedserve")

_BACKLOG = 20_000
_FLUSH_SECONDS = 0.05
_encode = json.JSONEncoder(default=str, check_circular=False).encode

# A request's start by `perf_counter`, its seconds, its id, its status, and the bytes in and out.
RequestFigures = tuple[float, float, str, int, int, int]


class _Event(NamedTuple):
    moment: float
    level: str
    message: str
    fields: dict[str, Any]
    traceback: str = ""


class _Handler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.events: collections.deque[_Event | str] = collections.deque(maxlen=_BACKLOG)
        self._as_json, self._line = as_json, _json_line if as_json else _text_line
        self._writing = threading.Lock()
        threading.Thread(target=self._write_forever, name="fusedserve-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        # Rendered now: a traceback keeps its frames' tensors alive.
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        level, fields = record.levelname.lower(), getattr(record, "fields", {})
        self.events.append(_Event(record.created, level, record.getMessage(), fields, trace))

    def emit_requests(self, texts: Mapping[str, str], requests: Sequence[RequestFigures]) -> None:
        """The lines that `emit` would give, from one format for all of them."""
        fields = {"request_id": "%s"}
        fields |= {name: _encode(text).replace("%", "%%") for name, text in texts.items()}
        fields |= {"status": "%d", "ms": "%r", "received": "%d", "sent": "%d"}
        if self._as_json:
            pairs = ", ".join([f'"{name}": {value}' for name, value in fields.items()])
            line = '{"time": "%s", "level": "info", "message": "request", ' + pairs + "}\n"
        else:
            pairs = " ".join([f"{name}={value}" for name, value in fields.items()])
            line = f"%s info request {pairs}\n"
        to_clock = time.time() - time.perf_counter()
        for start, seconds, request_id, status, received, sent in requests:
            moment = _timestamp(int((to_clock + start + seconds) * 1000))
            quoted, ms = encode_basestring_ascii(request_id), int(seconds * 1e6) / 1000
            self.events.append(line % (moment, quoted, status, ms, received, sent))

    def flush(self) -> None:
        """Give the writer a moment to finish, but never wait on a pipe that no one reads."""
        deadline = time.monotonic() + 1
        while (self.events or self._writing.locked()) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _write_forever(self) -> None:
        """What a full disk did not take is tried again. Meanwhile the oldest events are dropped."""
        descriptor, unwritten = sys.stderr.fileno(), b""
        while True:
            time.sleep(_FLUSH_SECONDS)
            with self._writing, contextlib.suppress(OSError):
                if not unwritten:
                    events = [self.events.popleft() for _ in range(len(self.events))]
                    lines = [each if isinstance(each, str) else self._line(each) for each in events]
                    unwritten = "".join(lines).encode()
                while unwritten:
                    unwritten = unwritten[os.write(descriptor, unwritten) :]


def replace_closed_streams() -> None:
    """Or a client's socket would get one of their numbers, and with it all that is printed."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))


def configure(log_format: str, level: str) -> None:
    as_json = log_format == "json" or (log_format == "auto" and not sys.stderr.isatty())
    logging.basicConfig(handlers=[_Handler(as_json)], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    log.setLevel(level.upper())


def log_requests(texts: Mapping[str, str], requests: Sequence[RequestFigures]) -> None:
    """Requests that have these fields in common.

    It skips the logging module where it can: a LogRecord costs as much as a fast-path request.
    """
    handlers = logging.root.handlers
    if len(handlers) == 1 and isinstance(handlers[0], _Handler):
        handlers[0].emit_requests(texts, requests)
        return
    for _, seconds, request_id, status, received, sent in requests:
        figures = {
            "status": status,
            "ms": int(seconds * 1e6) / 1000,
            "received": received,
            "sent": sent,
        }
        log.info("request", extra={"fields": {"request_id": request_id, **texts, **figures}})


@functools.lru_cache(maxsize=1)
def _timestamp(milliseconds: int) -> str:
    moment = datetime.datetime.fromtimestamp(milliseconds / 1000, datetime.UTC)
    return moment.isoformat("T", "milliseconds")


def _head(event: _Event) -> dict[str, str]:
    moment = _timestamp(int(event.moment * 1000))
    return {"time": moment, "level": event.level, "message": event.message}


def _json_line(event: _Event) -> str:
    trace = {"traceback": event.traceback} if event.traceback else {}
    return _encode({**_head(event), **event.fields, **trace}) + "\n"


def _text_line(event: _Event) -> str:
    pairs = [f"{name}={_encode(value)}" for name, value in event.fields.items()]
    lines = [" ".join([*_head(event).values(), *pairs])]
    lines += [f"    {line}" for line in event.traceback.splitlines()]
    escaped = (
        line if line.isprintable() else line.encode("unicode_escape").decode() for line in lines
    )
    return "".join(line + "\n" for line in escaped)
