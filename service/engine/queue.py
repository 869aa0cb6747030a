"""Decide what a free worker runs next. There is no timer: batches form from whatever is waiting."""

import threading
import time

from ..errors import ServiceError
from .batches import join
from .jobs import Job, Piece


class WorkQueue:
    """Jobs take turns, one slice each, so that a small one never waits for all of a large one."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: dict[Job, tuple[object, ...]] = {}  # in turn order, with their kinds
        self._staged_kinds_running: set[tuple[object, ...]] = set()
        self._closed = False

    def __len__(self) -> int:
        """In requests."""
        return sum([job.requests for job in list(self._jobs)])

    def offer(self, job: Job, ready_rows: int) -> None:
        """The first `ready_rows` samples of the job's input have arrived."""
        with self._changed:
            job.ready_rows = ready_rows
            self._enqueue_if_ready(job)

    def withdraw(self, job: Job, error: ServiceError) -> bool:
        """Run no more of the job, and say whether the workers are already done with it."""
        with self._changed:
            job.error = job.error or error
            self._jobs.pop(job, None)
            return job.running == 0

    def take(self) -> list[Piece]:
        """Wait for the next batch. It is empty once the queue is closed."""
        with self._changed:
            while not self._closed:
                # A second worker on the same tiny requests would only halve the batches.
                runnable = (j for j, k in self._jobs.items() if k not in self._staged_kinds_running)
                if first := next(runnable, None):
                    return self._batch_from(first)
                self._changed.wait()
            return []

    def finish(self, pieces: list[Piece]) -> list[Job]:
        """Return the jobs that have nothing more to wait for."""
        finished = []
        with self._changed:
            self._staged_kinds_running.discard(pieces[0].job.kind)
            for job, _, _ in pieces:
                job.running -= 1
                if job.error:
                    self._jobs.pop(job, None)
                if job.running == 0 and (job.error or job.taken_rows == job.rows):
                    finished.append(job)
        return finished

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _batch_from(self, first: Job) -> list[Piece]:
        kind = self._jobs[first]
        pieces = [self._slice(first)]
        if pieces[0].rows == first.rows and not first.task.compares:
            whole = [
                job
                for job, other in self._jobs.items()
                if other == kind
                and job.taken_rows == 0
                and job.ready_rows == job.rows <= job.plan.slice_rows
            ]
            pieces += map(self._slice, join([first, *whole], first.plan.slice_rows)[0][1:])
        if first.plan.staged:
            self._staged_kinds_running.add(kind)
        if self._jobs:
            self._changed.notify()
        return pieces

    def _slice(self, job: Job) -> Piece:
        del self._jobs[job]
        waited = time.perf_counter() - (job.ready_since or 0.0)
        job.seconds["queue"] = job.seconds.get("queue", 0.0) + waited
        piece = Piece(job, job.taken_rows, min(job.plan.slice_rows, job.rows - job.taken_rows))
        job.taken_rows += piece.rows
        job.running += 1
        self._enqueue_if_ready(job)
        return piece

    def _enqueue_if_ready(self, job: Job) -> None:
        wanted = min(job.plan.slice_rows, job.rows - job.taken_rows)
        if (
            0 < wanted <= job.ready_rows - job.taken_rows
            and not job.error
            and job not in self._jobs
        ):
            job.ready_since = time.perf_counter()
            kind = self._jobs[job] = job.kind
            if kind not in self._staged_kinds_running:
                self._changed.notify()
