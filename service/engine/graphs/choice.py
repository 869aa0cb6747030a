"""Which graph serves the jobs that wait, and how many of them."""

from typing import NamedTuple

from ..batches import join
from ..jobs import LARGEST_REPLAYED, Job
from .cache import GraphCache, Kind
from .graph import Graph

# Of work on the stream, which a small job may have to wait for.
MOST_BACKLOG_SECONDS = 0.004
_SLOW_SECONDS = 0.0005  # from here on, spare rows cost more than further graphs do


class Choice(NamedTuple):
    graph: Graph | None  # without one, the jobs are for the workers
    jobs: list[Job]


def choose(cache: GraphCache, jobs: list[Job]) -> Choice:
    """For jobs of one family, of which the first is always served."""
    if jobs[0].handle.without_graphs:
        return Choice(None, jobs)
    return (_staged if jobs[0].plan.staged_rows else _direct)(cache, jobs)


def _staged(cache: GraphCache, jobs: list[Job]) -> Choice:
    """The smallest graph for the whole batch, or else the largest."""
    handle, plan = jobs[0].handle, jobs[0].plan
    batch, longest = join(jobs, plan.staged_rows)
    kind = Kind(handle, longest.bucket_shapes if longest else plan.family, True)
    graphs, rows = cache.graphs(kind), sum([job.rows for job in batch])
    wanted = min(whole := 1 << (rows - 1).bit_length(), plan.staged_rows)
    if wanted in graphs and graphs[wanted].seconds > _SLOW_SECONDS:
        step = max(4, whole // 8)
        wanted = min(wanted, -(-rows // step) * step)
    if (graph := graphs.get(wanted)) is None:
        cache.want(kind, wanted)
        if not (graphs := cache.graphs(kind)):  # making room may have dropped them
            return Choice(None, batch)
        graph = graphs[next((size for size in graphs if size >= rows), max(graphs))]
    room, count = graph.rows, 0
    while count < len(batch) and (room := room - batch[count].rows) >= 0:
        count += 1
    return Choice(graph, batch[:count]) if count else Choice(None, batch)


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
