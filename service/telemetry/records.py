"""What is kept of a request: its timings, its metrics, its statistics, its log line and trace."""

import asyncio
import collections
import functools
import itertools
import logging
import random
import re
import time
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from ..errors import Disconnected, ServiceError
from .logs import log, log_requests
from .metrics import Metrics
from .statistics import Statistics

if TYPE_CHECKING:
    from .spans import Tracer

_ID = re.compile(r"[A-Za-z0-9._:-]{1,64}")
_MOST_PENDING = 256
_FLUSH_SECONDS = 0.02
_to_milliseconds = (1000.0).__mul__
_logged_alike = attrgetter("method", "path", "error", "revision", "trace_id")
_random_bits = random.Random().getrandbits  # loading a pair seeds the shared generator


class Record:
    """Filled in while a request runs, by its protocol and by the request core."""

    __slots__ = (
        "error", "id", "is_fast", "is_grpc", "lap_started", "method", "model", "path", "received",
        "revision", "rows", "sent", "stages", "started", "status", "trace_id", "traceparent",
        "tracestate",
    )  # fmt: skip

    def __init__(self, method: str, path: str, given_id: str = "", started: float = 0) -> None:
        self.method, self.path = method, path
        is_usable = given_id and _ID.fullmatch(given_id)
        self.id = given_id if is_usable else _random_bits(64).to_bytes(8).hex()
        self.model = self.revision = ""  # unless it reaches one that is served
        self.traceparent = self.tracestate = ""  # as the caller sent them
        self.trace_id = ""  # once it has ended, if it is part of a trace
        self.rows = self.status = self.received = self.sent = 0
        self.is_fast = self.is_grpc = False  # `is_fast` if it took the fast path
        self.error: ServiceError | None = None
        self.stages: dict[str, float] = {}
        self.started = self.lap_started = started or time.perf_counter()

    def lap(self, stage: str) -> None:
        """Count the time since the last lap toward `stage`."""
        now = time.perf_counter()
        self.stages[stage] = self.stages.get(stage, 0.0) + now - self.lap_started
        self.lap_started = now

    def timings(self) -> dict[str, float]:
        """The seconds of each stage, and in total so far."""
        return {**self.stages, "total": time.perf_counter() - self.started}

    def unexpected_error(self) -> ServiceError:
        """Log the exception that is being handled, and return what the client is told."""
        log.exception("Unexpected error", extra={"fields": {"request_id": self.id}})
        return ServiceError(f"Internal error; the server's log has more, under {self.id}.")


def server_timing(record: Record) -> bytes:
    stages, total = record.stages, time.perf_counter() - record.started
    if "total" in stages:  # it has ended
        return _timing_format(*stages) % tuple(map(_to_milliseconds, stages.values()))
    return _timing_format(*stages, "total") % (*map(_to_milliseconds, stages.values()), total * 1e3)


@functools.cache
def _timing_format(*stages: str) -> bytes:
    return ", ".join(f"{stage};dur=%.3f" for stage in stages).encode()


class Recorder:
    """Counts requests many at a time, since one by one that is a quarter of a small one's cost.

    Whoever reads the metrics or the statistics calls `flush` first. It belongs to the event loop.
    """

    def __init__(self, metrics: Metrics, key: bytes | None, tracer: "Tracer | None" = None) -> None:
        self.statistics = collections.defaultdict[str, Statistics](Statistics)  # by model
        self._metrics, self._key = metrics, key and key.decode()
        self._tracer = tracer
        self._pending: list[Record] = []

    def add(self, record: Record) -> None:
        """A request that has ended."""
        record.stages["total"] = time.perf_counter() - record.started
        self._pending.append(record)
        if record.error or len(self._pending) >= _MOST_PENDING:
            self.flush()
        elif len(self._pending) == 1:
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self.flush)

    def flush(self) -> None:
        records, self._pending = self._pending, []
        alike = collections.defaultdict[tuple[object, ...], list[Record]](list)
        for record in records:
            alike[record.model, record.status, record.is_fast, *record.stages].append(record)
        for group in alike.values():
            self._count(group)
        if self._tracer:
            self._tracer.trace(records, self._texts)
        if log.isEnabledFor(logging.INFO):
            for _, run in itertools.groupby(records, _logged_alike):
                self._log(list(run))

    def close(self) -> None:
        self.flush()
        if self._tracer:
            self._tracer.close()

    def _count(self, records: list[Record]) -> None:
        metrics, first = self._metrics, records[0]
        seconds = itertools.chain.from_iterable([record.stages.values() for record in records])
        by_request = np.fromiter(seconds, float).reshape(len(records), -1)
        stages = dict(zip(first.stages, by_request.T, strict=True))
        received, sent, rows = (
            sum(map(attrgetter(name), records)) for name in ("received", "sent", "rows")
        )
        metrics.record_requests(first.model, first.status, first.is_fast, received, sent, stages)
        if first.model:
            self.statistics[first.model].record(first.status == 200, rows, stages)
        for error in filter(None, map(attrgetter("error"), records)):
            if isinstance(error, Disconnected):
                metrics.disconnects.inc()
            elif error.refusal:
                metrics.refusals.labels(error.refusal).inc()

    def _log(self, records: list[Record]) -> None:
        texts, key = self._texts(records[0]), self._key
        del texts["request_id"]
        lines = [
            (
                r.started,
                r.stages["total"],
                r.id.replace(key, "<key>") if key else r.id,
                r.status,
                r.received,
                r.sent,
            )
            for r in records
        ]
        log_requests(texts, lines)

    def _texts(self, record: Record) -> dict[str, str]:
        texts = {"request_id": record.id, "method": record.method, "path": record.path}
        if record.error and not isinstance(record.error, Disconnected):
            texts["error"] = str(record.error)
        if self._key:  # for clients that put it in the wrong place
            texts = {name: text.replace(self._key, "<key>") for name, text in texts.items()}
        texts["path"] = texts["path"][:200]
        if record.revision:
            texts["revision"] = record.revision
        if record.trace_id:
            texts["trace_id"] = record.trace_id
        return texts
