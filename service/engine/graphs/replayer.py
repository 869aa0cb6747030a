"""Launch graphs from the event loop, and poll for their end between its other work."""

import asyncio
import collections
import contextlib
import time
from typing import Any, NamedTuple, Protocol

from fusedserve.models.signature import Shapes

from ...errors import ServiceError
from ...repository.handle import ModelHandle
from ...repository.turns import CANDIDATES, GRAPHS, Turn
from ...telemetry.logs import log
from ...telemetry.metrics import Metrics
from ..batches import join
from ..jobs import Job
from .cache import GraphCache, Kind, give_up_graphs
from .graph import Graph
from .stream import DriverError, GraphStream

# Of work on the stream, which a small job may have to wait for. Beyond it the device is the limit,
# and direct jobs, which run one by one, are better off in the workers' batches.
_MOST_BACKLOG_SECONDS = 0.004
_SPIN_SECONDS = 0.003  # after which a timer is prompt enough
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

    There is no timer: small jobs gather until the loop's turn ends, and while the staging buffers
    are in use.
    """

    def __init__(
        self, stream: GraphStream, cache: GraphCache, metrics: Metrics, engine: Supervisor
    ) -> None:
        self._stream, self._cache, self._metrics, self._engine = stream, cache, metrics, engine
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[tuple[ModelHandle, Shapes], list[Job]] = {}  # families take turns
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
        if not self._is_polling:
            self._is_polling = True
            self._loop.call_soon(self._poll)
        if plan.staged_rows:
            self._waiting.setdefault((job.handle, plan.family), []).append(job)
            job.is_open = True
            return
        kind = Kind.of(job.handle, plan)
        if not (graph := self._cache.graphs(kind).get(plan.rows)):
            self._cache.want(kind, plan.rows)
        if graph and self._backlog_seconds() < _MOST_BACKLOG_SECONDS:
            self._launch(graph, [job])
        else:
            self._engine.to_workers(job)

    def _backlog_seconds(self) -> float:
        return sum([launch.graph.seconds for launch in self._launches])

    def _launch_staged(self) -> None:
        while self._waiting and not self._is_staging_busy:
            family = next(iter(self._waiting))
            jobs = [job for job in self._waiting.pop(family) if not job.error]
            try:
                graph, batch = self._choose(jobs) if jobs else (None, [])
                if len(batch) < len(jobs):
                    taken = set(batch)
                    self._waiting[family] = [job for job in jobs if job not in taken]
                if graph:
                    self._launch(graph, batch)
                else:
                    for job in batch:
                        self._engine.to_workers(job)
            except Exception:
                log.exception("A batch could not be launched")
                for job in jobs:
                    self._engine.withdraw(
                        job, ServiceError("Internal error; see the server's log.")
                    )

    def _choose(self, jobs: list[Job]) -> tuple[Graph | None, list[Job]]:
        """The smallest graph for the first job's batch, or else the largest, and those it takes.

        Without a graph, the jobs that it returns are for the workers.
        """
        handle, plan = jobs[0].handle, jobs[0].plan
        if handle.without_graphs:
            return None, jobs
        batch, longest = join(jobs, plan.staged_rows)
        kind = Kind(handle, longest.bucket_shapes if longest else plan.family, True)
        graphs, rows = self._cache.graphs(kind), sum([job.rows for job in batch])
        bucket = min(1 << (rows - 1).bit_length(), plan.staged_rows)
        if (graph := graphs.get(bucket)) is None:
            self._cache.want(kind, bucket)
            if not (graphs := self._cache.graphs(kind)):  # making room may have dropped them
                return None, batch
            graph = graphs[next((size for size in graphs if size >= rows), max(graphs))]
        room, count = graph.rows, 0
        while count < len(batch) and (room := room - batch[count].rows) >= 0:
            count += 1
        return (graph, batch[:count]) if count else (None, batch)

    def _launch(self, graph: Graph, jobs: list[Job]) -> None:
        stream, first, started = self._stream, jobs[0], time.perf_counter()
        turns = (CANDIDATES, GRAPHS) if first.handle.model.runs_alone else (GRAPHS,)
        if not Turn.try_all(turns):
            for job in jobs:
                self._engine.to_workers(job)
            return
        try:
            if graph.staging:
                for job in jobs:
                    job.seal()
                graph.stage(jobs)
            staged, events = time.perf_counter(), [stream.mark()]
            if not graph.staging:
                graph.copy_in(first)
                events.append(stream.mark())
            graph.launch()
            events.append(stream.mark())
            if not graph.staging:
                graph.copy_out(first)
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
            self._launch_staged()
        finally:
            self._is_polling = bool(self._launches or self._waiting)
            if self.busy_seconds > _SPIN_SECONDS:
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
        for job in jobs:
            self._engine.to_workers(job)
