"""Read just enough of a request's bytes to tell what kind it is, for the fast path.

Two requests are of one kind if they agree in their target, in the headers that decide how they are
served, and in their body up to the tensors' values, apart from a /v2 `id`. Anything unusual is of
no kind, and is left to the HTTP parser and the ordinary routes.
"""

import functools
import hmac
import re
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from ...formats import npy

_MOST_HEAD_BYTES = 16 * 1024
_MOST_PREFIX_BYTES = 4096
_MOST_KIND_BYTES = 1024  # of the target and the headers, since kinds are remembered
_WHOLE_BYTES = 320 * 1024  # a larger request starts before all of it has arrived
_SNIFFED_BYTES = 12
_MOST_GAPS = 12

_HEAD = re.compile(
    rb"POST ([!-~]+) HTTP/1\.1\r\n(?:[-!#-'*+.0-9A-Z^-z|~]++:[\t -~\x80-\xff]*+\r\n)*+\r\n"
)
_DECISIVE = re.compile(
    rb"\n(accept|authorization|connection|content-(?:type|length|encoding)|expect|upgrade"
    rb"|inference-header-content-length|transfer-encoding|x-request-id|trace(?:parent|state)):"
    rb"[ \t]*+([^\r]*+)"
)
_ORDINARY_ONLY = frozenset([b"content-encoding", b"expect", b"transfer-encoding", b"upgrade"])
_ID = re.compile(rb'"id"\s*:\s*("(?:[^"\\]|\\.)*+")')
_LINE = re.compile(rb"\n([^:\r]++):([^\r]*+)")
_CALLERS_OWN = (b"x-request-id", b"traceparent", b"tracestate")
_VALUE_GAP = rb"[ \t]*+([\t -~\x80-\xff]*+)"
_ID_GAP = rb"([ !#-\[\]-~]{%d})"  # of the same length, and with nothing to escape


class _Head(NamedTuple):
    raw: bytes
    kind: tuple[bytes | None, ...]
    body_bytes: int
    json_bytes: int | None  # under /v2
    authorization: str
    request_id: str
    traceparent: str
    tracestate: str


@dataclass(slots=True)
class Match:
    raw: bytes  # all that comes before the values
    kind: tuple[object, ...]
    total_bytes: int
    body_bytes: int
    json_bytes: int  # under /v2
    authorization: str
    request_id: str
    traceparent: str
    tracestate: str
    echoed_id: bytes  # the /v2 `id` as a response spells it, if there is one

    @property
    def enough_bytes(self) -> int:
        """To start with."""
        return self.total_bytes if self.total_bytes <= _WHOLE_BYTES else len(self.raw)


class Incomplete(Exception):
    """More of the body is needed to tell."""


class RequestMatcher:
    """One connection's. The next request usually repeats the last, or differs only in its ids.

    Heads are compared in constant time. They hold the API key, and behind a proxy the next request
    may be someone else's.
    """

    def __init__(self) -> None:
        self._head: _Head | None = None
        self._match: Match | None = None
        self._stencil: _Stencil | None = None

    def match(self, data: bytes) -> Match | None:
        last, head = self._match, self._head
        if self._stencil:
            if match := self._stencil.match(data):
                return match
        elif last and hmac.compare_digest(data[: len(last.raw)], last.raw):
            return last
        if not (head and hmac.compare_digest(data[: len(head.raw)], head.raw)):
            head = self._head = _read_head(data)
        match = self._match = head and _read_prefix(head, data)
        self._stencil = _Stencil.between(last, match) if last and match else None
        return match


class _Stencil:
    """A request's bytes, with gaps for the values that change from one request to the next."""

    def __init__(self, model: Match, gaps: list[tuple[bytes, int, int, bytes]]) -> None:
        """Each gap has a name, a start, an end and a pattern."""
        fixed, pattern, at = [], b"", 0
        for _, start, end, gap in gaps:
            fixed.append(model.raw[at:start])
            pattern, at = b"%s(.{%d})%s" % (pattern, start - at, gap), end
        self._pattern = _compiled(b"%s(.{%d})()" % (pattern, len(model.raw) - at))
        self._model, self._fixed = model, b"".join([*fixed, model.raw[at:]])
        places = {gap[0]: 2 * index + 1 for index, gap in enumerate(gaps)}
        self._places = [places.get(name, -1) for name in (*_CALLERS_OWN, b"")]

    @classmethod
    def between(cls, earlier: Match, match: Match) -> "_Stencil | None":
        if (earlier.kind, earlier.body_bytes) != (match.kind, match.body_bytes):
            return None
        raw, head_end, gaps = match.raw, match.total_bytes - match.body_bytes, []
        earlier_lines = set(_LINE.findall(earlier.raw, 0, earlier.total_bytes - match.body_bytes))
        for line in _LINE.finditer(raw, 0, head_end):
            name, is_decisive = line[1].lower(), _DECISIVE.match(line[0].lower())
            if name in _CALLERS_OWN or not (is_decisive or line.groups() in earlier_lines):
                gaps.append((name, *line.span(2), _VALUE_GAP))
        if match.echoed_id and (found := _ID.search(raw, head_end)):
            gaps.append((b"", found.start(1) + 1, found.end(1) - 1, _ID_GAP % (len(found[1]) - 2)))
        return cls(match, gaps) if 0 < len(gaps) <= _MOST_GAPS else None

    def match(self, data: bytes) -> Match | None:
        if not (found := self._pattern.match(data, 0, _MOST_HEAD_BYTES)):
            return None
        parts, raw, model = found.groups(), found[0], self._model
        if not hmac.compare_digest(b"".join(parts[::2]), self._fixed):
            return None
        request_id, traceparent, tracestate, v2_id = self._places
        return Match(
            raw,
            model.kind,
            model.total_bytes + len(raw) - len(model.raw),
            model.body_bytes,
            model.json_bytes,
            model.authorization,
            parts[request_id].decode("latin-1").rstrip(" \t"),
            parts[traceparent].decode("latin-1"),
            parts[tracestate].decode("latin-1"),
            model.echoed_id and b'"%s"' % parts[v2_id],
        )


@functools.lru_cache(maxsize=256)
def _compiled(pattern: bytes) -> re.Pattern[bytes]:
    """It holds lengths and none of a request's text, so that connections share it."""
    return re.compile(pattern, re.DOTALL)


def _read_head(data: bytes) -> _Head | None:
    if not (found := _HEAD.match(data, 0, _MOST_HEAD_BYTES)):
        return None
    raw, headers = found[0], dict[bytes, bytes]()
    for line in _DECISIVE.finditer(raw.lower()):
        if line[1] in headers or line[1] in _ORDINARY_ONLY:
            return None
        headers[line[1]] = raw[line.start(2) : line.end()]
    get = headers.get
    length, json_length = get(b"content-length", b""), get(b"inference-header-content-length")
    kind = (found[1], get(b"content-type"), get(b"accept"), get(b"connection"))
    if not (_is_size(length) and (json_length is None or _is_size(json_length))):
        return None
    closes = b"close" in get(b"connection", b"").lower()
    if closes or sum(map(len, filter(None, kind))) > _MOST_KIND_BYTES:
        return None
    return _Head(
        raw,
        kind,
        int(length),
        None if json_length is None else int(json_length),
        get(b"authorization", b"").decode("latin-1"),
        get(b"x-request-id", b"").decode("latin-1").rstrip(" \t"),
        get(b"traceparent", b"").decode("latin-1"),
        get(b"tracestate", b"").decode("latin-1"),
    )


def _read_prefix(head: _Head, data: bytes) -> Match | None:
    start, size = len(head.raw), head.json_bytes
    if size is None:
        sniffed = data[start : start + _SNIFFED_BYTES]
        if len(sniffed) < min(_SNIFFED_BYTES, head.body_bytes):
            raise Incomplete
        size = _header_bytes(sniffed)
    if size > _MOST_PREFIX_BYTES or size >= head.body_bytes:
        return None
    raw, echoed_id = data[: start + size], b""
    if len(raw) < start + size:
        raise Incomplete
    prefix = raw[start:]
    if head.json_bytes and (found := _ID.search(prefix)):
        try:
            echoed_id = orjson.dumps(orjson.loads(found[1]))
        except orjson.JSONDecodeError:
            return None
        prefix = prefix[: found.start(1)] + b'""' + prefix[found.end() :]
    kind = (*head.kind, head.json_bytes is None, prefix, head.body_bytes - size)
    return Match(
        raw,
        kind,
        start + head.body_bytes,
        head.body_bytes,
        head.json_bytes or 0,
        head.authorization,
        head.request_id,
        head.traceparent,
        head.tracestate,
        echoed_id,
    )


def _header_bytes(start: bytes) -> int:
    """Of a .npy or a safetensors file. For anything else it is far too large."""
    if start.startswith(npy.MAGIC):
        end = 10 if start[6:7] == b"\1" else 12
        return end + int.from_bytes(start[8:end], "little")
    return 8 + int.from_bytes(start[:8], "little")


def _is_size(text: bytes) -> bool:
    return text.isdigit() and len(text) < 19
