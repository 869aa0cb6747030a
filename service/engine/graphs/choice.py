"""Which graph serves the jobs that wait, and how many of them."""

import bisect
import itertools
from typing import NamedTuple

from ..batches import join, within
from ..jobs import LARGEST_REPLAYED, Job
from .cache import GraphCache, Kind
from .graph import Graph

# Of work on the stream, which a small job may have to wait for.
MOST_BACKLOG_SECONDS = 0.004
_SLOW_SECONDS = 0.0005  # from here on, spare rows cost more than further graphs do
_PAUSE_SECONDS = 0.00025  # for which the GPU waits between two staged launches
_FEWEST_CUT_ROWS = 8  # for which a graph is captured to serve only a part of a batch
_FADING = 0.999  # of a time that rules a graph out, so that one unlucky launch is not its last


class Choice(NamedTuple):
    graph: Graph | None  # without one, the jobs are for the workers
    jobs: list[Job]


def choose(cache: GraphCache, jobs: list[Job]) -> Choice:
    """For jobs of one family, of which the first is always served."""
    if jobs[0].handle.without_graphs:
        return Choice(None, jobs)
    return (_staged if jobs[0].plan.staged_rows else _direct)(cache, jobs)


def _staged(cache: GraphCache, jobs: list[Job]) -> Choice:
    """The smallest graph for the whole batch, or else the largest. If it is slow, maybe a part."""
    handle, plan = jobs[0].handle, jobs[0].plan
    batch, longest = join(jobs, plan.staged_rows)
    kind = Kind(handle, longest.bucket_shapes if longest else plan.family, True)
    graphs, rows = cache.graphs(kind), sum([job.rows for job in batch])
    wanted = min(whole := 1 << (rows - 1).bit_length(), plan.staged_rows)
    if wanted in graphs and graphs[wanted].seconds > _SLOW_SECONDS:
        if len(batch) > 1:
            return _quickest_part(cache, batch)
        step = max(4, whole // 8)  # one job cannot be cut, so it gets sizes in between
        wanted = min(wanted, -(-rows // step) * step)
    if (graph := graphs.get(wanted)) is None:
        cache.want(kind, wanted)
        if not (graphs := cache.graphs(kind)):  # making room may have dropped them
            return Choice(None, batch)
        graph = graphs[next((size for size in graphs if size >= rows), max(graphs))]
    count = bisect.bisect(_running_rows(batch), graph.rows)
    return Choice(graph, batch[:count]) if count else Choice(None, batch)


def _quickest_part(cache: GraphCache, batch: list[Job]) -> Choice:
    """The graph that serves most rows a second. Jobs that are left out go first the next time."""
    first, parts = batch[0], dict[Kind, list[Job]]()
    for job in {job.plan.reach and job.plan.reach.bucket: job for job in batch}.values():
        part = [other for other in batch if _is_no_longer(other, job)]
        if part[0] is first:
            parts[Kind.of(job.handle, job.plan)] = part
    for kind, part in parts.items():
        filled = 1 << (sum([job.rows for job in part]).bit_length() - 1)
        if filled >= _FEWEST_CUT_ROWS and filled not in cache.graphs(kind):
            cache.want(kind, filled)
    best, best_rate = Choice(None, batch), 0.0
    for kind, part in parts.items():
        rows = _running_rows(part)
        for graph in cache.graphs(kind).values():
            count = bisect.bisect(rows, graph.rows)
            if count and (rate := rows[count - 1] / (graph.seconds + _PAUSE_SECONDS)) > best_rate:
                best, best_rate = Choice(graph, part[:count]), rate
            graph.seconds *= _FADING
            if count == len(part):
                break
    return best


def _is_no_longer(job: Job, other: Job) -> bool:
    reach, limit = job.plan.reach, other.plan.reach
    return not (reach and limit) or within(reach.bucket, limit.bucket)


def _running_rows(jobs: list[Job]) -> list[int]:
    return list(itertools.accumulate([job.rows for job in jobs]))


def _direct(cache: GraphCache, jobs: list[Job]) -> Choice:
    """The largest graph that the jobs fill. Spare rows would hold another graph's leftovers."""
    handle, plan = jobs[0].handle, jobs[0].plan
    most = min(
        len(jobs),
        plan.slice_rows // plan.rows,
        LARGEST_REPLAYED // (plan.input_bytes + plan.output_bytes),
    )
    # Only then is a job's part of an output in one piece.
    if most > 1 and any(port.batch_axis != 0 for port in handle.model.outputs):
        most = 1
    kind, wanted = Kind.of(handle, plan), plan.rows << (most.bit_length() - 1)
    if wanted not in cache.graphs(kind):
        cache.want(kind, wanted)
    filled = [graph for rows, graph in cache.graphs(kind).items() if rows <= wanted]
    if not filled:
        return Choice(None, jobs)
    graph = filled[-1]
    count = graph.rows // plan.rows
    is_too_small = graph.rows < wanted or count == 1 < len(jobs)
    if is_too_small and len(jobs) / count * graph.seconds > MOST_BACKLOG_SECONDS:
        return Choice(None, jobs)  # a worker's one large batch is quicker
    return Choice(graph, jobs[:count])
