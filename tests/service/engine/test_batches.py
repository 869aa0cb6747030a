"""Jobs of any lengths and types in one batch, on the workers and as graphs."""

import asyncio
import random
import threading
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

from fusedserve.models.signature import OutputPort, Padding, Port, free_sizes
from fusedserve.service.engine.allowance import TimeAllowance
from fusedserve.service.engine.batches import join
from fusedserve.service.engine.engine import Engine
from fusedserve.service.engine.graphs import choice, stream
from fusedserve.service.engine.graphs.graph import Graph
from fusedserve.service.engine.graphs.replayer import Replayer
from fusedserve.service.engine.jobs import Job, Task, input_sizes, output_sizes, plan_job
from fusedserve.service.memory.slots import Slot
from fusedserve.service.repository.handle import ModelHandle
from fusedserve.service.repository.served import LoadedModel
from fusedserve.service.repository.turns import CANDIDATES
from fusedserve.service.telemetry.metrics import Metrics

from cases import DEVICE
from emulated_graphs import EmulatedStream

LONGEST = 600


def forward(x, ids):
    """Any other padding than -3 and 7 would show in the second and third outputs."""
    real = ids != 7
    return (
        (x * real[:, :, None]).transpose(0, 1),
        (x.float() + 3).sum((1, 2)).to(x.dtype),
        real.sum(1),
        ids > 3,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Toy(LoadedModel):
    def output_shapes(self, shapes):
        free_sizes(self.ports, shapes)
        (rows, tokens, width), _ = shapes
        return (tokens, rows, width), (rows,), (rows,), (rows, tokens)

    def scratch_bytes(self, shapes, of_reference):
        return 16 * sum(input_sizes(self, shapes))

    def example(self):
        return draw(random.Random(0), self, 2, 5)

    declared_output_shapes = comparison_bytes = None


def toy(dtype="float32", width=4, run=forward, **largest):
    unused = "summary entry arguments backend backend_reason weights self_check full_size standard"
    return Toy(
        name="toy",
        device=DEVICE,
        ports=(
            Port("x", ("batch", "tokens", width), dtype),
            Port("ids", ("batch", "tokens"), "int64"),
        ),
        outputs=(
            OutputPort("by_token", dtype, 1),
            OutputPort("total", dtype, 0),
            OutputPort("count", "int64", 0),
            OutputPort("large", "bool", 0),
        ),
        largest_sizes={"tokens": LONGEST} | largest,
        padding=Padding(("tokens",), {"x": -3, "ids": 7}),
        reference=None,
        run_fused=run,
        run_reference=run,
        **dict.fromkeys(unused.split()),
    )


def draw(chance, model, rows, tokens):
    """Whole numbers, so that the sums are exact in any order."""
    generator, port = torch.Generator().manual_seed(chance.getrandbits(32)), model.ports[0]
    x = torch.randint(-4, 5, (rows, tokens, port.axes[2]), generator=generator)
    return x.to(getattr(torch, port.dtype)), torch.randint(7, (rows, tokens), generator=generator)


def job_for(handle, inputs):
    model = handle.model
    plan = plan_job(model, tuple(tuple(x.shape) for x in inputs), Task.FUSED)
    given = {
        port.name: Slot(tuple(x.shape), x.view(-1).view(torch.uint8).numpy().data, None, port.dtype)
        for port, x in zip(model.ports, inputs, strict=True)
    }
    sizes = output_sizes(model, plan.output_shapes)
    wanted = {
        port.name: Slot(shape, memoryview(bytearray(b"\1" * size)), None, port.dtype)
        for port, shape, size in zip(model.outputs, plan.output_shapes, sizes, strict=True)
    }
    return Job(handle, Task.FUSED, plan, given, wanted)


async def serve(engine, handle, requests):
    jobs = [job_for(handle, inputs) for inputs in requests]
    with engine._fused._changed:  # so that they are all waiting when a worker looks
        for job in jobs:
            engine.offer(job, job.rows)
    await asyncio.gather(*(job.done for job in jobs))
    return jobs


def assert_each_has_its_own(jobs, requests):
    for job, inputs in zip(jobs, requests, strict=True):
        assert job.error is None
        for slot, want in zip(job.outputs.values(), forward(*inputs), strict=True):
            assert torch.equal(slot.tensor(), want)


def with_engine(model, scenario, graph_bytes=0):
    async def main():
        handle, engine = ModelHandle(model), Engine(DEVICE, Metrics(), pytest.fail)
        engine.start()
        try:
            await engine.use_graphs([handle], graph_bytes)
            await asyncio.wait_for(scenario(engine, handle), 120)
        finally:
            engine.close()

    asyncio.run(main())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("width", [4, 2048], ids=["staged", "from their own buffers"])
def test_the_workers_pad_and_trim(dtype, width):
    chance, batches = random.Random(width), []

    def run(x, ids):
        batches.append(x.shape)
        return forward(x, ids)

    async def scenario(engine, handle):
        lengths = [33, 1, 70, 34, 128, 33] if width == 4 else [33, 60, 34]
        requests = [
            draw(chance, handle.model, chance.randint(1, 3 if width == 4 else 1), n)
            for n in lengths
        ]
        jobs = await serve(engine, handle, requests)
        assert_each_has_its_own(jobs, requests)
        assert {job.plan.staged for job in jobs} == {width == 4}
        assert batches == [(sum(len(x) for x, _ in requests), max(lengths), width)]

    with_engine(toy(dtype, width, run), scenario)


@pytest.fixture
def graphs(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(stream, "stream_for", EmulatedStream)
    monkeypatch.setattr(TimeAllowance, "has_time", lambda _: True)


@pytest.fixture
def launches(graphs, monkeypatch):
    """The rows of each graph that was launched, and of its jobs."""
    seen, launch = [], Replayer._launch

    def noting(self, family, graph, jobs):
        launch(self, family, graph, jobs)
        if family not in self._parked:
            seen.append((graph.rows, sum(job.rows for job in jobs)))

    monkeypatch.setattr(Replayer, "_launch", noting)
    return seen


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_so_do_graphs(dtype, graphs, monkeypatch):
    monkeypatch.setattr(choice, "_SLOW_SECONDS", 60)  # which an emulated graph would be
    chance = random.Random(1)

    async def scenario(engine, handle):
        shared = 0
        while shared < 10 and not handle.without_graphs:
            lengths = [chance.choice([3, 16, 17, 30]) for _ in range(chance.randint(3, 4))]
            requests = [draw(chance, handle.model, chance.randint(1, 2), n) for n in lengths]
            jobs = await serve(engine, handle, requests)
            assert_each_has_its_own(jobs, requests)
            is_one_replay = len({job.seconds["copy_out"] for job in jobs}) == 1
            shared += is_one_replay and not jobs[0].taken_rows and len(set(lengths)) > 1
        assert (shared, handle.without_graphs) == (10, None)
        assert len(engine.graphs) <= 2 * 4  # two lengths, and 1 to 8 rows

    with_engine(toy(dtype), scenario, 2**28)


@pytest.mark.parametrize(("slow_from", "rows"), [(0, 20), (60, 32)])
def test_only_a_slow_graph_gets_sizes_between_powers_of_two(slow_from, rows, launches, monkeypatch):
    monkeypatch.setattr(choice, "_SLOW_SECONDS", slow_from)

    async def scenario(engine, handle):
        while launches.count((rows, 17)) < 10:
            requests = [draw(random.Random(len(launches)), handle.model, 17, 9)]
            assert_each_has_its_own(await serve(engine, handle, requests), requests)
        assert launches[-5:] == [(rows, 17)] * 5

    with_engine(toy(), scenario, 2**28)


@pytest.mark.parametrize(
    ("lengths", "served", "graph"),
    [
        ([100] * 3, [0, 1, 2], (4, 128)),
        ([100] * 36, range(32), (32, 128)),
        ([100] * 60, range(60), (64, 128)),
        ([20] * 15 + [100] * 5 + [9], [*range(15), 20], (16, 32)),
        ([100] + [20] * 15, range(16), (16, 128)),  # the oldest is never left out
    ],
)
def test_a_slow_model_runs_the_part_of_a_batch_that_pays_best(lengths, served, graph):
    def graphs_of(kind):
        length = kind.shapes[0][1]
        return {
            n: SimpleNamespace(rows=n, length=length, seconds=6e-4 + 7e-7 * n * length)
            for n in (1, 2, 4, 8, 16, 32, 64)
        }

    async def scenario():
        handle = ModelHandle(toy())
        jobs = [job_for(handle, draw(random.Random(0), handle.model, 1, n)) for n in lengths]
        chosen = choice.choose(SimpleNamespace(graphs=graphs_of), jobs)
        assert chosen.jobs == [jobs[index] for index in served]
        assert (chosen.graph.rows, chosen.graph.length) == graph

    asyncio.run(scenario())


def test_each_part_of_a_cut_batch_gets_its_own_outputs(launches, monkeypatch):
    def seconds(graph):
        return 1e-3 + 1e-5 * graph.rows * graph._plan.shapes[0][1]

    monkeypatch.setattr(Graph, "seconds", property(seconds, lambda *_: None))
    chance = random.Random(3)

    async def scenario(engine, handle):
        cut = 0
        while cut < 10:
            lengths = [chance.choice([3, 16, 17, 30]) for _ in range(9)]
            requests, before = [draw(chance, handle.model, 1, n) for n in lengths], len(launches)
            assert_each_has_its_own(await serve(engine, handle, requests), requests)
            cut += len(launches) > before + 1 and len(engine.graphs) > 3

    with_engine(toy(), scenario, 2**28)


class BatchFirst(Toy):
    def output_shapes(self, shapes):
        return super().output_shapes(shapes)[1:]


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("is_batch_first", [True, False])
def test_larger_jobs_share_a_graph_that_they_fill(rows, is_batch_first, launches, monkeypatch):
    monkeypatch.setattr(choice, "MOST_BACKLOG_SECONDS", 60)  # an emulated graph is slow
    chance, model = random.Random(rows), replace(toy(width=2048), padding=None)
    if is_batch_first:
        changed = {"outputs": model.outputs[1:], "run_fused": lambda *x: forward(*x)[1:]}
        model = BatchFirst(**vars(model) | changed)
    sizes = {rows, 2 * rows, 4 * rows} if is_batch_first else {rows}

    async def scenario(engine, handle):
        while len(launches) < 30 or not sizes <= {size for size, _ in launches}:
            requests = [draw(chance, model, rows, 40) for _ in range(chance.randint(1, 7))]
            for job, inputs in zip(await serve(engine, handle, requests), requests, strict=True):
                assert not (job.plan.staged or job.error or handle.without_graphs)
                wanted = forward(*inputs)[is_batch_first:]
                assert all(map(torch.equal, map(Slot.tensor, job.outputs.values()), wanted))
        assert set(launches) == {(size, size) for size in sizes}

    with_engine(model, scenario, 2**30)


def test_steady_traffic_returns_to_graphs_after_a_candidate_ran_on_a_worker(launches):
    def run(x, ids):
        with CANDIDATES:
            return forward(x, ids)

    def hold():
        with CANDIDATES:
            is_held.set()
            may_end.wait(60)

    is_held, may_end = threading.Event(), threading.Event()

    async def scenario(engine, handle):
        requests = [draw(random.Random(0), handle.model, 2, 5)]  # like its example
        threading.Thread(target=hold).start()
        await asyncio.to_thread(is_held.wait)
        jobs = [job_for(handle, requests[0]) for _ in range(2)]
        for job in jobs:
            engine.offer(job, job.rows)
            await asyncio.sleep(0.01)
        may_end.set()
        await asyncio.gather(*(job.done for job in jobs))
        assert_each_has_its_own(jobs, requests * 2)
        assert ([job.taken_rows for job in jobs], launches) == ([2, 0], [(2, 2)])

    with_engine(replace(toy(run=run), runs_alone=True), scenario, 2**28)


def joined_job(handle, requests):
    job = job_for(handle, requests[0])
    first = requests[0][0].nbytes
    job.is_open, job.joined_spans = True, [slice(0, first), slice(first, None)]
    for inputs in requests[1:]:
        values = b"".join(x.view(-1).view(torch.uint8).numpy().tobytes() for x in inputs)
        job.joined.append(memoryview(bytearray(values)))
    return job


@pytest.mark.parametrize("graph_bytes", [0, 2**28], ids=["workers", "graphs"])
def test_requests_that_joined_a_job_get_their_own_outputs(graph_bytes, graphs):
    chance = random.Random(2)

    async def scenario(engine, handle):
        served = 0
        while served < 12:
            sizes = [(chance.randint(1, 2), chance.choice([3, 16, 30])) for _ in range(2)]
            groups = [
                [draw(chance, handle.model, *size) for _ in range(chance.randint(1, 3))]
                for size in sizes
            ]
            jobs = [joined_job(handle, requests) for requests in groups]
            for job in jobs:
                engine.offer(job, job.plan.rows) if graph_bytes else engine.to_workers(job)
            await asyncio.gather(*(job.done for job in jobs))
            for job, requests in zip(jobs, groups, strict=True):
                assert_each_has_its_own(map(job.only, range(job.requests)), requests)
            served += bool(graph_bytes) != bool(jobs[0].taken_rows)
            assert not (graph_bytes and handle.without_graphs)

    with_engine(toy(), scenario, graph_bytes)


def test_a_request_that_fails_takes_none_of_its_job_with_it():
    def run(x, ids):
        assert x.isfinite().all()
        return forward(x, ids)

    async def scenario(engine, handle):
        requests = [draw(random.Random(seed), handle.model, 2, 9) for seed in range(3)]
        requests[1][0][1, 2] = torch.inf
        engine.to_workers(job := joined_job(handle, requests))
        await job.done
        assert (job.error, list(job.failures)) == (None, [1])
        assert_each_has_its_own([job.only(0), job.only(2)], requests[::2])

    with_engine(toy(run=run), scenario)


@pytest.mark.parametrize("seed", range(20))
def test_a_batch_never_takes_more_than_its_jobs_reserved(seed):
    chance = random.Random(seed)
    model = toy(batch=chance.choice([5, 1000]))

    async def scenario():
        handle = ModelHandle(model)
        lengths = [
            chance.choice([chance.randint(1, 40), chance.randint(1, LONGEST)]) for _ in range(30)
        ]
        jobs = [job_for(handle, draw(chance, model, chance.randint(1, 4), n)) for n in lengths]
        batch, longest = join(jobs, jobs[0].plan.slice_rows)
        rows, (length,) = sum(job.rows for job in batch), longest.bucket
        assert batch[0] is jobs[0] and len(batch) > 1
        assert max(job.plan.shapes[0][1] for job in batch) <= length <= LONGEST
        assert rows <= model.largest_sizes["batch"]
        shapes = ((rows, length, 4), (rows, length))
        moved = input_sizes(model, shapes) + output_sizes(model, model.output_shapes(shapes))
        used = sum(moved) + model.scratch_bytes(shapes, False)
        assert used <= sum(job.plan.device_bytes for job in batch)

    asyncio.run(scenario())


def test_an_output_of_another_shape_is_an_error_and_is_not_trimmed():
    def run(x, ids):
        first, *rest = forward(x, ids)
        return torch.cat([first, first], 2), *rest

    async def scenario(engine, handle):
        (job,) = await serve(engine, handle, [draw(random.Random(0), handle.model, 2, 9)])
        assert "The model failed" in str(job.error)

    with_engine(toy(run=run), scenario)
