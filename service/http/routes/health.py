"""The probes, the summary and the metrics."""

import asyncio

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from fusedserve import __version__

from ...runtime import Phase
from .context import TheExchange, TheRuntime, not_ready

router = APIRouter(tags=["health"])


class Probe(BaseModel):
    status: Phase
    live: bool
    ready: bool
    error: str | None = None


class Summary(Probe):
    version: str | None = None
    device: str | None = None
    device_name: str | None = None
    weights: str | None = None
    models: dict[str, str] | None = None
    on_reference: dict[str, str] | None = None  # the models that a mismatch has switched, and why
    unavailable: dict[str, str] | None = None  # the models that do not serve, and why
    requests_in_flight: int | None = None


def _probe(runtime: TheRuntime, response: Response, healthy: bool) -> Probe:
    phase = runtime.phase
    probe = Probe(status=phase, live=phase is not Phase.FAILED, ready=phase is Phase.READY)
    if not healthy:
        probe.error = not_ready(runtime, response)
    return probe


@router.get("/v2/health/live", response_model_exclude_none=True)
@router.get("/health/live", response_model_exclude_none=True)
async def live(runtime: TheRuntime, response: Response) -> Probe:
    """200 unless the engine has failed."""
    return _probe(runtime, response, runtime.phase is not Phase.FAILED)


@router.get("/v2/health/ready", response_model_exclude_none=True)
@router.get("/health/ready", response_model_exclude_none=True)
async def ready(runtime: TheRuntime, response: Response) -> Probe:
    """200 once the first models are loaded and checked, and until the server starts to stop."""
    return _probe(runtime, response, runtime.phase is Phase.READY)


@router.get("/health", response_model_exclude_none=True)
async def summary(runtime: TheRuntime, exchange: TheExchange, response: Response) -> Summary:
    """Readiness, with the device and each model's backend for callers that have the key."""
    probe = dict(await ready(runtime, response))
    if not exchange.authorised:
        return Summary(**probe)
    repository = runtime.repository
    handles = repository.handles.values()
    absent = [name for name in repository.names if name not in repository.handles]
    return Summary(
        **probe,
        version=__version__,
        device=str(runtime.device),
        device_name=runtime.device_name,
        weights=repository.weights,
        models={handle.name: handle.backend for handle in handles},
        on_reference={h.name: h.on_reference for h in handles if h.on_reference} or None,
        unavailable={name: repository.status(name).reason for name in absent} or None,
        requests_in_flight=runtime.core.count_in_flight(),
    )


@router.get("/metrics", response_class=Response)
async def metrics(runtime: TheRuntime) -> Response:
    """Prometheus text."""
    runtime.recorder.flush()
    text = await asyncio.to_thread(generate_latest, runtime.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)
