"""What all requests share, and the gauges that show its load."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Protocol

import torch

from ..engine.engine import Engine
from ..errors import DeadlineExceeded, ServiceError, Stopping
from ..memory.admission import NOTHING, Admission
from ..memory.pool import HostPool
from ..memory.shared.regions import Regions
from ..settings import Settings
from ..telemetry.metrics import Metrics
from ..telemetry.records import Record
from .shadow import ShadowVerifier


class Cancellable(Protocol):
    deadline: float  # by `time.monotonic`
    timeout: float
    records: list[Record]  # one for each request that it stands for

    def cancel(self, error: ServiceError) -> None: ...


class Core:
    """Belongs to the event loop. `on_failure` is called there if the engine cannot go on."""

    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        metrics: Metrics,
        on_failure: Callable[[str], None],
    ) -> None:
        self.settings, self.device = settings, device
        self.in_flight: set[Cancellable] = set()
        self.admission = Admission(NOTHING, HostPool(device), settings.max_queue)
        self.regions = Regions(device)
        self.engine = Engine(device, metrics, on_failure)
        self.shadow = ShadowVerifier(settings, metrics, self.admission, self.engine)
        self._add_gauges(metrics)
        self._timer: asyncio.TimerHandle | None = None
        self.next_deadline = math.inf

    def count_in_flight(self) -> int:
        return sum([len(request.records) for request in list(self.in_flight)])

    def wake_at(self, deadline: float) -> None:
        """One timer serves all requests, since few of them ever reach their deadline."""
        if self._timer:
            self._timer.cancel()
        self.next_deadline = deadline
        self._timer = asyncio.get_running_loop().call_later(
            deadline - time.monotonic(), self._expire
        )

    def cut_off(self) -> None:
        """End the requests that a stop can wait for no longer."""
        for request in list(self.in_flight):
            request.cancel(Stopping())

    def _expire(self) -> None:
        now, self.next_deadline = time.monotonic(), math.inf
        if later := [r.deadline for r in self.in_flight if now < r.deadline < math.inf]:
            self.wake_at(min(later))
        for request in [request for request in self.in_flight if request.deadline <= now]:
            request.cancel(DeadlineExceeded(request.timeout))

    def _device_budget(self) -> int:
        graphs = self.engine.graphs
        return self.admission.budget.device + (0 if graphs is None else graphs.budget)

    def _add_gauges(self, metrics: Metrics) -> None:
        gauge, admission, device = metrics.add_gauge, self.admission, self.device
        gauge("requests_in_flight", "Inference requests in progress.", self.count_in_flight)
        about = "Requests waiting for memory, or for the device."
        gauge("queue_depth", about, lambda: len(admission.waiting), queue="memory")
        gauge("queue_depth", about, lambda: self.engine.queued, queue="device")
        about = "Memory that admitted requests hold."
        gauge("reserved_bytes", about, lambda: admission.reserved.host, memory="host")
        gauge("reserved_bytes", about, lambda: admission.reserved.device, memory="device")
        about = "Memory that requests may hold. The device's includes the part for CUDA graphs."
        gauge("budget_bytes", about, lambda: admission.budget.host, memory="host")
        gauge("budget_bytes", about, self._device_budget, memory="device")
        gauge("idle_pool_bytes", "Host buffers kept for reuse.", lambda: admission.pool.idle_bytes)
        engine, about = self.engine, "GPU memory that CUDA graphs hold, and may hold."
        gauge("graphs", "CUDA graphs that are kept.", lambda: len(engine.graphs or ()))
        gauge("graph_bytes", about, lambda: getattr(engine.graphs, "used_bytes", 0), kind="used")
        gauge("graph_bytes", about, lambda: getattr(engine.graphs, "budget", 0), kind="budget")
        on_gpu, cuda = device.type == "cuda", torch.cuda
        total = cuda.get_device_properties(device).total_memory if on_gpu else 0
        about = "GPU memory: in tensors, held by the allocator, and on the card."
        for kind, read in {
            "allocated": lambda: on_gpu and cuda.memory_allocated(device),
            "reserved": lambda: on_gpu and cuda.memory_reserved(device),
            "total": lambda: total,
        }.items():
            gauge("gpu_memory_bytes", about, read, kind=kind)
