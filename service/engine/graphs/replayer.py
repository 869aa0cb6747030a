"""Launch graphs from the event loop, and poll for their end between its other work."""

import asyncio
import collections
import contextlib
import time
from typing import Any, NamedTuple, Protocol

from ...errors import ServiceError
from ...repository.turns import CANDIDATES, GRAPHS, Turn
from ...telemetry.logs import log
from ...telemetry.metrics import Metrics
from ..jobs import Job
from .cache import GraphCache, Kind, give_up_graphs
from .choice import MOST_BACKLOG_SECONDS, choose
from .graph import Graph
from .stream import DriverError, GraphStream

_MOST_LAUNCHES = 2  # one runs and one is ready, and meanwhile the next batch gathers
_SPIN_SECONDS = 0.003  # around a launch's expected end; otherwise a timer is prompt enough
_POLL_SECONDS = 0.001


class Supervisor(Protocol):
    """The engine."""

    def to_workers(self, job: Job) -> None: ...
    def withdraw(self, job: Job, error: ServiceError) -> None: ...
    def complete(self, jobs: list[Job]) -> None: ...


class _Launch(NamedTuple):
    graph: Graph
    jobs: list[Job]
    events: list[Any]
    turns: tuple[Turn, ...]
    started: float
    staging_seconds: float


class Replayer:
    """Whatever it cannot run, or fails to, goes to the workers, which also find a dead GPU.

    There is no timer: jobs gather until the loop's turn ends, and while the staging buffers or the
    stream are in use.
    """

    def __init__(
        self, stream: GraphStream, cache: GraphCache, metrics: Metrics, engine: Supervisor
    ) -> None:
        self._stream, self._cache, self._metrics, self._engine = stream, cache, metrics, engine
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[Kind, list[Job]] = {}  # families take turns
        self._parked: set[Kind] = set()
        self._launches = collections.deque[_Launch]()
        self._is_staging_busy = self._is_polling = False

    @property
    def queued(self) -> int:
        return sum([job.requests for jobs in list(self._waiting.values()) for job in jobs])

    @property
    def busy_seconds(self) -> float:
        return time.perf_counter() - self._launches[0].started if self._launches else 0.0

    def offer(self, job: Job) -> None:
        """A job whose input has all arrived."""
        plan, job.ready_since = job.plan, time.perf_counter()
        job.is_open = is_staged = bool(plan.staged_rows)
        family = Kind(job.handle, plan.family if is_staged else plan.shapes, is_staged)
        self._waiting.setdefault(family, []).append(job)
        self._poll_soon()

    def _poll_soon(self) -> None:
        if not self._is_polling:
            self._is_polling = True
            self._loop.call_soon(self._poll)

    def _is_full(self) -> bool:
        backlog = sum([launch.graph.seconds for launch in self._launches])
        return len(self._launches) >= _MOST_LAUNCHES or backlog >= MOST_BACKLOG_SECONDS

    def _launch_waiting(self) -> None:
        for family, jobs in list(self._waiting.items()):
            if (family.staged and self._is_staging_busy) or family in self._parked:
                continue
            try:
                self._serve(family, [job for job in jobs if not job.error])
            except Exception:
                log.exception("A batch could not be launched")
                self._waiting.pop(family, None)
                for job in jobs:
                    self._engine.withdraw(
                        job, ServiceError("Internal error; see the server's log.")
                    )

    def _serve(self, family: Kind, jobs: list[Job]) -> None:
        graph, batch = choose(self._cache, jobs) if jobs else (None, [])
        if graph and not graph.staging and self._is_full():
            self._waiting[family] = jobs  # which keeps its turn
            return
        del self._waiting[family]
        if len(batch) < len(jobs):
            taken = set(batch)
            self._waiting[family] = [job for job in jobs if job not in taken]
        if graph:
            self._launch(family, graph, batch)
        else:
            self._to_workers(batch)

    def _to_workers(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._engine.to_workers(job)

    def _park(self, family: Kind, until: Job) -> None:
        """Workers that were fed without a pause would never give a candidate's turn back."""

        def resume(_: object) -> None:
            self._parked.remove(family)
            self._poll_soon()

        self._parked.add(family)
        until.done.add_done_callback(resume)

    def _launch(self, family: Kind, graph: Graph, jobs: list[Job]) -> None:
        stream, started = self._stream, time.perf_counter()
        turns = (CANDIDATES, GRAPHS) if family.handle.model.runs_alone else (GRAPHS,)
        if not Turn.try_all(turns):
            self._park(family, until=jobs[-1])
            self._to_workers(jobs)
            return
        try:
            if graph.staging:
                for job in jobs:
                    job.seal()
                graph.stage(jobs)
            staged, events = time.perf_counter(), [stream.mark()]
            if not graph.staging:
                graph.copy_in(jobs)
                events.append(stream.mark())
            graph.launch()
            events.append(stream.mark())
            if not graph.staging:
                graph.copy_out(jobs)
                events.append(stream.mark())
        except Exception as error:
            self._abandon(jobs, turns, error)
            return
        for job in jobs:
            job.running = 1
        if graph.staging:
            self._is_staging_busy = True
        self._launches.append(_Launch(graph, jobs, events, turns, started, staged - started))

    def _poll(self) -> None:
        try:
            while self._launches and self._finish(self._launches[0]):
                pass
            if self._waiting:
                self._launch_waiting()
        finally:
            self._is_polling = bool(self._launches or self._waiting.keys() - self._parked)
            expected = self._launches[0].graph.seconds if self._launches else 0.0
            if abs(self.busy_seconds - expected) > _SPIN_SECONDS:
                self._loop.call_later(_POLL_SECONDS, self._poll)
            elif self._is_polling:
                self._loop.call_soon(self._poll)

    def _finish(self, launch: _Launch) -> bool:
        """Says whether the launch is over."""
        graph, jobs, events, turns, *_ = launch
        failure = None
        try:
            if not self._stream.has_reached(events[-1]):
                return False
            self._collect(launch)
        except Exception as error:
            failure = error
        self._launches.popleft()
        if graph.staging:
            self._is_staging_busy = False
        for job in jobs:
            job.running = 0
        if failure:
            self._abandon(jobs, turns, failure)
        else:
            Turn.release_all(turns)
            self._engine.complete(jobs)
        return True

    def _collect(self, launch: _Launch) -> None:
        graph, jobs, events, _, started, copy_in = launch
        if graph.staging:
            (compute,), before = self._stream.seconds_between(events), time.perf_counter()
            graph.unstage(jobs)
            copy_out = time.perf_counter() - before
        else:
            copy_in, compute, copy_out = self._stream.seconds_between(events)
        graph.seconds = copy_in + compute + copy_out
        rows = requests = 0
        for job in jobs:
            rows, requests = rows + job.rows, requests + job.requests
            job.seconds = {
                "queue": started - (job.ready_since or started),
                "copy_in": copy_in,
                "compute": compute,
                "copy_out": copy_out,
            }
        self._metrics.record_batch(jobs[0].handle.name, rows, requests, as_graph=True)

    def _abandon(self, jobs: list[Job], turns: tuple[Turn, ...], error: Exception) -> None:
        with contextlib.suppress(DriverError):
            self._stream.synchronize()  # a copy may still be using the jobs' memory
        Turn.release_all(turns)
        if isinstance(error, DriverError):
            give_up_graphs(jobs[0].handle, error)
        else:
            log.error("A graph could not be replayed", exc_info=error)
        self._to_workers(jobs)
