"""Gives each job to a graph or to the workers, and supervises both.

The workers are threads that take batches from a queue.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

import torch

from fusedserve.kernels.faults import is_out_of_memory, is_sticky

from ..errors import ServiceError, Unavailable
from ..repository.handle import ModelHandle
from ..telemetry.logs import log
from ..telemetry.metrics import Metrics
from .graphs import stream
from .graphs.cache import GraphCache
from .graphs.replayer import Replayer
from .jobs import FUSED_GPU_WORKERS, Job, Piece, Task
from .queue import WorkQueue
from .runner import Runner

T = TypeVar("T")


class Engine:
    """Its methods belong to the event loop. `on_failure` is called there if it can't go on."""

    def __init__(
        self, device: torch.device, metrics: Metrics, on_failure: Callable[[str], None]
    ) -> None:
        self._device = device
        self._metrics = metrics
        self._on_failure = on_failure
        self._open_jobs: set[Job] = set()
        self._busy_since: dict[str, float] = {}
        self._failure: ServiceError | None = None
        # Kept for good: freeing pinned memory after a sticky error would abort the process.
        self._runners: list[Runner] = []
        # The references have a worker of their own, so that checking never holds up serving.
        self._fused, self._checks = WorkQueue(), WorkQueue()
        self.graphs: GraphCache | None = None
        self._replayer: Replayer | None = None
        self._no_graphs = (
            "they need an NVIDIA GPU" if device.type == "cpu" else "they are turned off"
        )

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        fused_workers = FUSED_GPU_WORKERS if self._device.type == "cuda" else 1
        for index, queue in enumerate([self._fused] * fused_workers + [self._checks]):
            name = f"fusedserve-worker-{index}"
            threading.Thread(target=self._serve, args=(queue,), name=name, daemon=True).start()

    async def use_graphs(self, handles: Iterable[ModelHandle], budget: int) -> None:
        try:
            if budget and (graph_stream := stream.stream_for(self._device)):
                self.graphs = GraphCache(graph_stream, budget, self.to_workers)
                self._replayer = Replayer(graph_stream, self.graphs, self._metrics, self)
        except (OSError, RuntimeError) as error:
            log.warning("CUDA graphs cannot be used: %s", error)
            self._no_graphs = str(error)
        for handle in handles:
            await self.warm_up(handle)

    async def warm_up(self, handle: ModelHandle) -> None:
        """Try a model's graph on its example, so that it is known from the start if it has none."""
        if self.graphs is None:
            handle.without_graphs = self._no_graphs
        elif job := self.graphs.capture_example(handle):
            await asyncio.shield(job.done)

    @contextlib.asynccontextmanager
    async def without_captures(self) -> AsyncIterator[None]:
        """For a load, which waits for the whole device. During a capture that is an error."""
        async with contextlib.nullcontext() if self.graphs is None else self.graphs.paused():
            yield

    @property
    def queued(self) -> int:
        return (
            len(self._fused) + len(self._checks) + (self._replayer.queued if self._replayer else 0)
        )

    @property
    def has_backlog(self) -> bool:
        """Whether a request is waiting for a fused worker or for a graph."""
        return len(self._fused) > 0 or bool(self._replayer and self._replayer.queued)

    def offer(self, job: Job, ready_rows: int) -> None:
        """The first `ready_rows` samples of the job's input have arrived."""
        plan = job.plan
        is_whole = ready_rows == plan.rows and not (job.ready_rows or job.error or self._failure)
        if self._replayer and plan.replayable and is_whole and not job.handle.without_graphs:
            self._open_jobs.add(job)
            self._replayer.offer(job)
        else:
            self.to_workers(job, ready_rows)

    def to_workers(self, job: Job, ready_rows: int | None = None) -> None:
        job.seal()
        if error := self._failure or job.error:
            self.withdraw(job, error)
        elif not job.done.done():
            self._open_jobs.add(job)
            self._queue_of(job).offer(job, ready_rows or job.rows)

    def complete(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._open_jobs.discard(job)
            if not job.done.done():
                job.done.set_result(None)

    def withdraw(self, job: Job, error: ServiceError) -> None:
        """Drop what has not started. `job.done` still says when its memory is free."""
        job.is_open = False
        if self._queue_of(job).withdraw(job, error) or self._failure:
            self.complete([job])

    def check_progress(self, hang_seconds: float) -> None:
        now = time.monotonic()
        busy = {name: now - since for name, since in list(self._busy_since.items())}
        busy["a CUDA graph"] = self._replayer.busy_seconds if self._replayer else 0
        for name, seconds in busy.items():
            if seconds > hang_seconds:
                self._fail(f"{name} has been stuck for over {hang_seconds:g} s (--hang-timeout)")

    def close(self) -> None:
        self._fused.close()
        self._checks.close()

    def _queue_of(self, job: Job) -> WorkQueue:
        return self._fused if job.task is Task.FUSED else self._checks

    def _fail(self, reason: str) -> None:
        if self._failure is None:
            message = "The engine has failed and this server is stopping; try another."
            self._failure = Unavailable(message)
            for job in list(self._open_jobs):
                self.withdraw(job, self._failure)
            self._on_failure(f"The engine failed: {reason}")

    def _serve(self, queue: WorkQueue) -> None:
        name = threading.current_thread().name

        def note_progress() -> None:
            self._busy_since[name] = time.monotonic()

        try:
            torch.set_grad_enabled(False)
            runner = Runner(self._device, note_progress)
            self._runners.append(runner)
            while pieces := queue.take():
                note_progress()
                self._run(runner, pieces)
                del self._busy_since[name]
                self._on_loop(self.complete, queue.finish(pieces))
                pieces.clear()  # or this worker would keep their memory alive while it waits
        except BaseException as error:
            log.exception("%s stopped", name)
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            self._on_loop(self._fail, reason)

    def _on_loop(self, callback: Callable[[T], None], argument: T) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, as it may during a capture
            self._loop.call_soon_threadsafe(callback, argument)

    def _run(self, runner: Runner, pieces: list[Piece]) -> None:
        first = pieces[0].job
        try:
            seconds = runner.run(pieces)
        except Exception as error:
            if is_sticky(error):
                raise
            runner.settle()
            failure = _explain(error, first)
        else:
            for job, _, _ in pieces:
                for stage, duration in seconds.items():
                    job.seconds[stage] = job.seconds.get(stage, 0.0) + duration
            if not (first.task.compares or first.chore):
                rows = sum([piece.rows for piece in pieces])
                requests = sum([piece.job.requests for piece in pieces])
                self._metrics.record_batch(first.handle.name, rows, requests)
            return
        if isinstance(failure, Unavailable):
            torch.cuda.empty_cache()  # only now: the exception was holding the batch's tensors
        if len(pieces) > 1:  # find out whose fault it was
            for piece in pieces:
                self._run(runner, [piece])
        elif first.joined:
            for place, alone in enumerate(map(first.only, range(first.requests))):
                self._run(runner, [Piece(alone, 0, alone.rows)])
                first.seconds |= alone.seconds
                if alone.error:
                    first.failures[place] = alone.error
        else:
            first.error = first.error or failure


def _explain(error: Exception, job: Job) -> ServiceError:
    if is_out_of_memory(error):
        log.warning("%s ran out of memory", job.handle.name)
        return Unavailable("The device ran out of memory; try again.", refusal="out_of_memory")
    log.exception("%s failed", job.handle.name)
    return ServiceError(f"The model failed with {type(error).__name__}; the server's log has more.")
