"""The scenarios that both servers run, over HTTP or over gRPC."""

import dataclasses
import math

from ..baselines.bare_socket import BareSocket
from ..baselines.triton_repository import fused_name
from ..connections import SMALL_BYTES
from ..discovery import discover
from ..generator import LoadGenerator
from ..report import Summary, summarise
from ..worker import Step
from ..workload import LoadError, Target, Workload
from .results import BARE, CHANGING, OURS, TRITON, Results, Row
from .scenarios import ARCHITECTURES, Scenario

# As shares of the time for a figure.
_WARM_UP, _SETTLING, _BARE_SOCKET = 0.25, 0.05, 0.5
_MANY_SHAPES_SECONDS = 3.0  # of warm-up, since a server may prepare something for each shape


@dataclasses.dataclass(frozen=True)
class Targets:
    """One server's two protocols."""

    url: str
    grpc_port: int | None
    timeout: float

    @property
    def http(self) -> Target:
        return Target(self.url, "v2", timeout=self.timeout)

    def of(self, scenario: Scenario) -> Target:
        if not scenario.is_grpc:
            return self.http
        return dataclasses.replace(
            self.http, url=f"grpc://127.0.0.1:{self.grpc_port}", client="grpc"
        )


@dataclasses.dataclass
class SideBySide:
    """All servers get the same bytes, and have their outputs checked against one reference."""

    results: Results
    generator: LoadGenerator
    bare: BareSocket
    ours: Targets
    theirs: Targets | None
    seconds: float
    _workload: Workload | None = None

    def measure(self, scenario: Scenario) -> None:
        with self.results.figure(str(scenario)):
            workload = self._discover(scenario)
            # A client's first request is slower. Leaving it out suits only short requests, since
            # the next ones of other clients would queue behind work that is not counted.
            is_small = 4 * math.prod(scenario.shape) <= SMALL_BYTES
            step = Step(scenario.clients, None, self.seconds, is_small * _SETTLING * self.seconds)
            ours = self.ours.of(scenario)
            runs = {OURS: (ours, workload, step)}
            if not scenario.is_grpc:  # which has no fast path to lose, and no bare server
                runs[CHANGING] = ours, workload, dataclasses.replace(step, changing_headers=True)
                bare, (imitated,) = self.bare.imitate(ours, [workload])
                shorter = dataclasses.replace(step, duration=_BARE_SOCKET * self.seconds)
                runs[BARE] = bare, imitated, shorter
            if self.theirs:
                for count in scenario.instances:
                    renamed = dataclasses.replace(workload, model=fused_name(scenario.model, count))
                    runs[_triton_run(count)] = self.theirs.of(scenario), renamed, step
            about = {"model": scenario.model, "shape": scenario.shape, "clients": scenario.clients}
            about |= {"lengths": scenario.lengths} if scenario.lengths else {}
            row, summaries = self.results.add(scenario.part, about), {}
            warm_up = _WARM_UP * self.seconds
            if scenario.part == ARCHITECTURES:
                warm_up = max(self.seconds, _MANY_SHAPES_SECONDS * (scenario.clients > 1))
            brief = {CHANGING: 0.0, BARE: _WARM_UP * _BARE_SOCKET * self.seconds}
            for server, run in runs.items():
                with self.results.figure(f"{scenario}, {server}"):
                    summaries[server] = self._run(*run, brief.get(server, warm_up))
                    row |= figures(summaries, scenario.instances)

    def _discover(self, scenario: Scenario) -> Workload:
        known = self._workload
        if known is None or (known.model, known.shape) != (scenario.model, scenario.shape):
            (known,) = discover(self.ours.http, {scenario.model: 1}, scenario.sizing)
        self._workload = known
        return known

    def _run(self, target: Target, workload: Workload, step: Step, warm_up: float) -> Summary:
        """The seconds of warm-up are a step of their own, which ends with its slowest request."""
        first = [dataclasses.replace(step, duration=warm_up, warmup=0)]
        for each in (*(first if warm_up else []), step):
            tally = self.generator.run(target, [workload], each)
            if tally.errors:
                raise LoadError(str(dict(tally.errors)))
        return summarise(target.url, step, tally)


def figures(summaries: dict[str, Summary], instances: tuple[int, ...]) -> Row:
    """A row's figures. Triton Server has one only once all of its runs are in."""
    row: Row = {}
    shown = {name: summaries[name] for name in (OURS, CHANGING, BARE) if name in summaries}
    if all(_triton_run(count) in summaries for count in instances):
        best = max(instances, key=lambda count: summaries[_triton_run(count)].requests_per_second)
        shown[TRITON], row["triton_instances"] = summaries[_triton_run(best)], best
    return row | {
        "requests_per_second": {name: run.requests_per_second for name, run in shown.items()},
        "ms": {name: run.latency_ms["p50"] for name, run in shown.items()},
        "stages_ms": shown[OURS].server_stages_ms if OURS in shown else {},
        "runs": {
            name: {
                "requests": run.requests,
                "requests_per_second": run.requests_per_second,
                "latency_ms": run.latency_ms,
            }
            for name, run in summaries.items()
        },
    }


def _triton_run(instances: int) -> str:
    return f"{TRITON}, {instances} instance{'s' * (instances > 1)}"
