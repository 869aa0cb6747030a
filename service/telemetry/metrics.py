"""Prometheus metrics. Every label value comes from a fixed set, never from a client."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ..errors import REFUSALS

LATENCY_BUCKETS = (
    0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
    1, 2.5, 5, 10, 30, 60,
)  # fmt: skip
_BOUNDS = np.array(LATENCY_BUCKETS)
VERIFICATION_OUTCOMES = ("passed", "uninformative", "failed")
SKIP_REASONS = ("busy", "memory", "error")
ROLLOUT_OUTCOMES = ("loaded", "unloaded", "failed")

LabelValues = Callable[[], Sequence[Sequence[str]]]


class _Latencies(Collector):
    """Histograms that take many observations at once: a request makes eight."""

    def __init__(self) -> None:
        # By model and stage: the count in each bucket, then in +Inf, then the sum.
        self._series: dict[str, collections.defaultdict[str, np.ndarray]] = {}

    def observe(self, model: str, stages: Mapping[str, np.ndarray]) -> None:
        if model not in self._series:
            empty = np.zeros(len(LATENCY_BUCKETS) + 2)
            self._series[model] = collections.defaultdict(empty.copy, total=empty.copy())
        for stage, seconds in stages.items():
            series = self._series[model][stage]
            added = np.bincount(_BOUNDS.searchsorted(seconds), minlength=len(series)) + series
            added[-1] += seconds.sum()
            self._series[model][stage] = added  # in one step, since a scrape reads from a thread

    def collect(self) -> Iterator[HistogramMetricFamily]:
        whole = HistogramMetricFamily(
            "fusedserve_request_duration_seconds",
            "Successful inference requests, from headers to the last byte sent.",
            labels=["model"],
        )
        stages = HistogramMetricFamily(
            "fusedserve_stage_duration_seconds",
            "Time in each stage of a successful inference request.",
            labels=["model", "stage"],
        )
        bounds = [floatToGoString(bound) for bound in (*LATENCY_BUCKETS, math.inf)]
        for model, by_stage in list(self._series.items()):
            for stage, series in list(by_stage.items()):
                *counts, seconds = series.tolist()
                buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
                family, labels = (whole, [model]) if stage == "total" else (stages, [model, stage])
                family.add_metric(labels, buckets, seconds)
        yield from (whole, stages)


class _Info(Collector):
    """A gauge of ones, whose series come and go."""

    def __init__(self, name: str, about: str, labels: Sequence[str], read: LabelValues) -> None:
        self._name, self._about, self._labels, self._read = name, about, labels, read

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily(f"fusedserve_{self._name}", self._about, labels=self._labels)
        for values in self._read():
            family.add_metric(values, 1)
        yield family


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="fusedserve", registry=self.registry)
        counter = functools.partial(Counter, namespace="fusedserve", registry=self.registry)
        histogram = functools.partial(Histogram, namespace="fusedserve", registry=self.registry)
        self._gauge = functools.partial(Gauge, namespace="fusedserve", registry=self.registry)
        self._gauges: dict[str, Gauge] = {}

        def cached_histogram(*arguments: Any, **options: Any) -> Callable[[str], Histogram]:
            return functools.cache(histogram(*arguments, **options).labels)

        # Caching `labels` halves the cost of recording a request.
        self._requests = functools.cache(
            counter("requests", "Requests, by model and status.", ["model", "status"]).labels
        )
        self._bytes = functools.cache(
            counter("bytes", "Body bytes, received or sent.", ["model", "direction"]).labels
        )
        self._fast_path_requests = functools.cache(
            counter("fast_path_requests", "Requests that took the fast path.", ["model"]).labels
        )
        self._replays = functools.cache(
            counter("graph_replays", "Runs of a model as a CUDA graph.", ["model"]).labels
        )
        self._latencies = _Latencies()
        self.registry.register(self._latencies)
        self._batch_rows = cached_histogram(
            "batch_rows",
            "Samples in each run of a model.",
            ["model"],
            buckets=[2**power for power in range(11)],
        )
        self._batch_requests = cached_histogram(
            "batch_requests",
            "Requests that shared each run of a model.",
            ["model"],
            buckets=[2**power for power in range(9)],
        )
        self.verifications = counter(
            "verifications", "Comparisons with the reference.", ["model", "outcome"]
        )
        self.skipped_verifications = counter(
            "skipped_verifications",
            "Sampled responses that were not compared.",
            ["model", "reason"],
        )
        self.saved_cases = counter("saved_cases", "Mismatches saved for a replay.", ["model"])
        self._failed_backends = self._gauge(
            "failed_backends", "Faster backends that failed when the model was loaded.", ["model"]
        )
        self.on_reference = self._gauge(
            "on_reference", "1 once a mismatch has switched a model to its reference.", ["model"]
        )
        self._rollouts = counter(
            "rollouts", "Revisions that were loaded or unloaded, or failed.", ["model", "outcome"]
        )
        self.refusals = counter("refusals", "Requests turned away, by reason.", ["reason"])
        self.disconnects = counter("disconnects", "Clients that left or stopped reading.")
        for reason in REFUSALS:
            self.refusals.labels(reason)

    def add_model(self, name: str) -> None:
        """Start at zero, so that a rate sees the first event."""
        self._latencies.observe(name, {})
        for status in (200, 500, 503):
            self._requests(name, status)
        for outcome in VERIFICATION_OUTCOMES:
            self.verifications.labels(name, outcome)
        for reason in SKIP_REASONS:
            self.skipped_verifications.labels(name, reason)
        self.saved_cases.labels(name)
        self.on_reference.labels(name)
        self._fast_path_requests(name)
        self._replays(name)
        self._failed_backends.labels(name)
        self.add_rollouts(name, ROLLOUT_OUTCOMES)

    def add_rollouts(self, name: str, outcomes: Sequence[str]) -> None:
        for outcome in outcomes:
            self._rollouts.labels(name, outcome)

    def record_rollout(self, name: str, outcome: str, failed_backends: int = 0) -> None:
        """A model's counters run on across revisions, and its gauges describe the present one."""
        self._rollouts.labels(name, outcome).inc()
        if outcome != "failed":
            self._failed_backends.labels(name).set(failed_backends)
            self.on_reference.labels(name).set(0)

    def add_info(self, name: str, about: str, labels: Sequence[str], read: LabelValues) -> None:
        """`read` gives the labels' values of each series. A scrape calls it from a thread."""
        self.registry.register(_Info(name, about, labels, read))

    def add_gauge(
        self, name: str, description: str, read: Callable[[], float], **labels: str
    ) -> None:
        """Add a gauge that is read at each scrape."""
        if name not in self._gauges:
            self._gauges[name] = self._gauge(name, description, list(labels))
        gauge = self._gauges[name]
        (gauge.labels(**labels) if labels else gauge).set_function(read)

    def record_batch(self, model: str, rows: int, requests: int, as_graph: bool = False) -> None:
        self._batch_rows(model).observe(rows)
        self._batch_requests(model).observe(requests)
        if as_graph:
            self._replays(model).inc()

    def batches(self, model: str) -> int:
        name = "fusedserve_batch_rows_count"
        return int(self.registry.get_sample_value(name, {"model": model}) or 0)

    def record_requests(
        self,
        model: str,
        status: int,
        are_fast: bool,
        received: int,
        sent: int,
        stages: Mapping[str, np.ndarray],
    ) -> None:
        """Several requests, with the seconds that each took in each stage."""
        self._requests(model, status).inc(count := len(stages["total"]))
        self._bytes(model, "received").inc(received)
        self._bytes(model, "sent").inc(sent)
        if are_fast:
            self._fast_path_requests(model).inc(count)
        if status == 200 and "compute" in stages:
            self._latencies.observe(model, stages)
