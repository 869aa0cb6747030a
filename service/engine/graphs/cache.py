"""Which graphs are kept, and when another is captured."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from fusedserve.kernels.faults import is_out_of_memory, is_sticky
from fusedserve.models.signature import Shapes

from ...errors import Unprocessable
from ...repository.handle import ModelHandle
from ...repository.turns import CANDIDATES, GRAPHS
from ...telemetry.logs import log
from ..allowance import TimeAllowance
from ..batches import Staging
from ..jobs import Job, JobPlan, Task, plan_job
from .graph import Graph, NotReplayable, ReplayTest
from .stream import GraphStream

_SIGHTINGS = 3  # of a size, before it is captured
_MOST_SIGHTED = 4096
_MOST_GRAPHS = 512
_EXECUTABLE_BYTES = 64 * 1024  # what the driver keeps for a graph, roughly
_ROUNDING_BYTES = 24 * 2**20  # torch's allocator takes 2 or 20 MiB at a time
_CAPTURE_TIME_SHARE = 0.05


class Kind(NamedTuple):
    """The jobs that one family of graphs, for several sizes of batch, can serve."""

    handle: ModelHandle
    shapes: Shapes  # of one sample if they are staged, and otherwise of one job
    staged: bool

    @classmethod
    def of(cls, handle: ModelHandle, plan: JobPlan) -> "Kind":
        if not plan.staged_rows:
            return cls(handle, plan.shapes, False)
        return cls(handle, plan.reach.bucket_shapes if plan.reach else plan.family, True)


class GraphCache:
    """Belongs to the event loop. `run_chore` takes a capture to a worker, so no request waits."""

    def __init__(self, stream: GraphStream, budget: int, run_chore: Callable[[Job], None]) -> None:
        self.budget, self._pool_bytes = budget, 0
        self._stream, self._staging, self._run_chore = stream, Staging(stream.device), run_chore
        # By kind, the least recently used first; then by rows, the fewest first.
        self._graphs = collections.OrderedDict[Kind, dict[int, Graph]]()
        self._sightings = collections.Counter[tuple[Kind, int]]()
        self._allowance = TimeAllowance(_CAPTURE_TIME_SHARE)
        self._capturing: asyncio.Future[None] | None = None
        self._is_paused = False

    def __len__(self) -> int:
        return sum(map(len, list(self._graphs.values())))  # metrics ask from a thread

    @property
    def used_bytes(self) -> int:
        return self._pool_bytes + len(self) * _EXECUTABLE_BYTES

    def graphs(self, kind: Kind) -> dict[int, Graph]:
        if graphs := self._graphs.get(kind):
            self._graphs.move_to_end(kind)
        return graphs or {}

    def want(self, kind: Kind, rows: int) -> None:
        """A graph for so many rows would have served a batch."""
        if len(self._sightings) >= _MOST_SIGHTED:
            self._sightings.clear()
        self._sightings[kind, rows] += 1
        is_due = self._sightings[kind, rows] >= _SIGHTINGS
        is_free = not (self._capturing or self._is_paused or kind.handle.is_dropped)
        if is_due and is_free and self._allowance.has_time():
            self._start_capture(kind, rows)

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Replays go on, but no request leads to a capture."""
        self._is_paused = True
        try:
            if self._capturing:
                await asyncio.wait([self._capturing])
            yield
        finally:
            self._is_paused = False

    def capture_example(self, handle: ModelHandle) -> Job | None:
        shapes = tuple(tuple(x.shape) for x in handle.model.example())
        plan = handle.cached(plan_job, shapes, Task.FUSED)
        return self._start_capture(Kind.of(handle, plan), plan.rows) if plan.replayable else None

    def _start_capture(self, kind: Kind, rows: int) -> Job | None:
        handle, shapes = kind.handle, kind.shapes
        if handle.model.is_batched:
            shapes = tuple((rows, *shape[1:]) for shape in shapes)
        self._sightings[kind, rows] = -(2**30)  # unless it works
        try:
            plan = handle.cached(plan_job, shapes, Task.FUSED)
        except Unprocessable:  # a batch larger than the model takes
            return None
        # Its test needs as much again, outside the pool.
        need = 2 * plan.device_bytes + _ROUNDING_BYTES
        # A further batch size leaves room for the others, or they would keep evicting each other.
        if need > (self.budget // 2 if kind in self._graphs else self.budget):
            return None
        if afresh := self.used_bytes + need > self.budget:
            self._graphs.clear()  # they share their memory, so only all together can free it
        while len(self) >= _MOST_GRAPHS:
            self._graphs.popitem(last=False)
        made: list[Graph] = []
        job = Job.for_chore(handle, plan, lambda: made.extend(self._capture(kind, plan, afresh)))
        self._run_chore(job)
        release = handle.lease()

        def keep(_: object) -> None:
            self._capturing = None
            self._allowance.spend(job.seconds.get("chore", 0.0))
            if made:
                self._sightings.pop((kind, rows), None)
                self._graphs[kind] = dict(sorted({**self.graphs(kind), rows: made[0]}.items()))
                handle.on_free[self] = lambda: self._forget(handle)
            elif handle.without_graphs:
                self._forget(handle)

        job.done.add_done_callback(keep)
        job.done.add_done_callback(lambda _: release())
        self._capturing = job.done
        return job

    def _forget(self, handle: ModelHandle) -> None:
        for kind in [kind for kind in self._graphs if kind.handle is handle]:
            del self._graphs[kind]

    def _capture(self, kind: Kind, plan: JobPlan, afresh: bool) -> list[Graph]:
        """On the worker that runs references, so that none of their code runs meanwhile."""
        handle, stream = kind.handle, self._stream
        try:
            test = ReplayTest(handle.model, plan.shapes)
            with CANDIDATES, GRAPHS:
                try:
                    if afresh:
                        stream.empty_pool()
                    graph = Graph(
                        handle.model, plan, stream, self._staging if kind.staged else None
                    )
                    test.require_same(graph)
                    return [graph]
                finally:
                    self._pool_bytes = stream.pool_bytes()
        except Exception as error:
            if is_sticky(error):
                raise
            if not is_out_of_memory(error):
                give_up_graphs(handle, error)
            return []


def give_up_graphs(handle: ModelHandle, error: Exception) -> None:
    cause = str(error).partition("\n")[0][:200]
    if "implicit" in cause or "legacy stream" in cause:
        cause = "it uses the default stream"
    if not isinstance(error, NotReplayable):
        cause = f"it cannot be captured ({cause})"
    handle.without_graphs = cause
    log.warning("%s runs without CUDA graphs: %s", handle.name, cause)
