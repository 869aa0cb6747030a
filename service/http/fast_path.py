"""The fast path: a binary request of a kind that an ordinary route has served before.

All that the route decided (model, format, shapes, memory, the response's header) holds for every
request of that kind, on any connection. These then need no HTTP parser and no ASGI call, and the
small ones no coroutine.
"""

from ..engine.jobs import Task
from ..inference.async_request import AsyncRequest
from ..inference.ranges import has_bounds
from ..inference.sources import StreamedSource
from ..memory.slots import buffer_spans
from ..runtime import Phase, Runtime
from ..telemetry.records import Record
from .fast_request import FastRequest, Template
from .routes.v2_infer import JSON_LENGTH
from .transport.direct import Wire
from .transport.exchange import Response, header_lines
from .transport.matching import Match

_MOST_KINDS = 1024
_READY = Phase.READY


class FastPath:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._templates: dict[object, Template] = {}

    def learn(self, match: Match, request: AsyncRequest, response: Response) -> None:
        """From a request that was served in one slice, with binary tensors of the model's types."""
        job, ports = request.job, request.model.ports
        if not (job and job.task is Task.FUSED and (values := response.parts[1:])):
            return
        sent = [name for name, slot in job.outputs.items() if any(slot.memory is v for v in values)]
        if len(sent) < len(values) or not isinstance(response.parts[0], bytes):
            return  # some values were converted, or are in its JSON
        plan, in_body, end = job.plan, {}, 0
        for name, source in request.sources.items():
            if not isinstance(source, StreamedSource) or source.scratch_bytes:
                return
            in_body[name] = slice(end, end := end + len(job.inputs[name].memory))
        is_simple = plan.staged_rows or (len(ports) == 1 and not has_bounds(ports[0]))
        if (
            not is_simple
            or plan.rows > plan.slice_rows
            or end != match.total_bytes - len(match.raw)
        ):
            return
        if match.echoed_id != response.echoed_id or match.raw.count(b'"id"') > 1:
            return
        before_id, after_id = response.parts[0], b""
        if match.echoed_id:
            before_id, _, after_id = before_id.partition(b'"id":' + match.echoed_id)
            before_id += b'"id":'
        slots = [*job.inputs.values(), *job.outputs.values()]
        # A staged job's inputs stay where they arrived.
        kept = [0 if plan.staged and i < len(ports) else len(s.memory) for i, s in enumerate(slots)]
        spans = buffer_spans(kept)
        headers = response.headers | {"x-model-revision": request.handle.revision}
        if match.echoed_id:  # with which it changes
            del headers[JSON_LENGTH]
        if len(self._templates) >= _MOST_KINDS:
            del self._templates[next(iter(self._templates))]
        self._templates[match.kind] = Template(
            handle=request.handle,
            path=request.record.path,
            options=request.options,
            plan=plan,
            need=request.ticket.held,
            inputs=[(p, in_body[p.name], span) for p, span in zip(ports, spans, strict=False)],
            outputs=list(zip(request.model.outputs, spans[len(ports) :], strict=True)),
            sent=[(name, len(job.outputs[name].memory)) for name in sent],
            has_bounds=any(map(has_bounds, ports)),
            headers=header_lines(headers),
            before_id=before_id,
            after_id=after_id,
        )

    def knows(self, match: Match) -> bool:
        return match.kind in self._templates

    def start(
        self, match: Match, values: memoryview, wire: Wire, since: float
    ) -> FastRequest | None:
        """Returns None to leave the request to the ordinary route, which also refuses it."""
        if not (template := self._templates.get(match.kind)):
            return None
        runtime, handle = self._runtime, template.handle
        if runtime.phase is not _READY or handle.is_dropped or handle.on_reference:
            return None
        if match.echoed_id and (
            match.json_bytes > runtime.settings.max_json_bytes
            or match.body_bytes > runtime.settings.max_body_bytes
        ):  # by a longer id
            return None
        if runtime.key is not None and not runtime.is_authorised(match.authorization):
            return None
        record = Record("POST", template.path, match.request_id, since)
        record.received, record.is_fast = match.body_bytes, True
        record.traceparent, record.tracestate = match.traceparent, match.tracestate
        if template.has_bounds and not template.is_within_bounds(values):
            return None
        if (request := template.latest) and request.join(record, values, template.need):
            request.callers.append((wire, match.echoed_id))
            return request
        request, has_started = (
            FastRequest(runtime, template, record, (wire, match.echoed_id)),
            False,
        )
        try:
            has_started = request.start(values)
        finally:
            if not has_started:
                request.close()
        return request if has_started else None
