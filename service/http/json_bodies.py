"""JSON bodies and responses: their limit, the memory that reading them takes, and their threads."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..errors import BadRequest, NotAcceptable, TooLarge
from ..formats import json_reader, json_writer
from ..formats.dtypes import HALF_TYPES, Described
from ..inference.async_request import AsyncRequest, EncodingBytes
from ..memory.admission import Need
from ..memory.slots import Slot
from ..memory.threads import Threads, in_thread
from .transport.body import Body

SMALL_BYTES = 64 * 1024  # read without a reservation, like a binary tensor's header
_INLINE_BYTES = 16 * 1024
_PIECE_BYTES = 2**20
# More threads would only take the GIL from the event loop more often.
_THREADS = Threads(2, "fusedserve-json")

T = TypeVar("T")


async def read_text(
    request: AsyncRequest, body: Body, length: int | None = None
) -> bytes | bytearray:
    """The next `length` bytes, by default all, with memory reserved for parsing them."""
    limit, admission = request.core.settings.json_limit, request.core.admission
    stated = length or body.length
    _check_size(stated or 0, limit)
    if (stated or 0) <= SMALL_BYTES:
        start = await body.peek(length or SMALL_BYTES + 1)
        if len(start) <= SMALL_BYTES:
            _check_size(len(start), limit)
            return _whole(await body.read(len(start)), length)

    if stated:
        await request.reserve(_to_parse(request, stated))
    text, end = bytearray(), length or limit + 1
    while len(text) < end:
        if not stated:  # a bytearray grows by an eighth, and a piece is copied once on its way
            room = min(len(text) * 9 // 8 + 2 * _PIECE_BYTES, admission.budget.host)
            await request.reserve(Need(host=room))
        await admission.trim_pool()
        if not (piece := await body.read(min(_PIECE_BYTES, end - len(text)))):
            break
        text += piece
        _check_size(len(text), limit)
        admission.check_possible(_to_parse(request, len(text)))
    await request.reserve(_to_parse(request, len(text)))
    await admission.trim_pool()
    return _whole(text, length)


async def parse(request: AsyncRequest, text: bytes | bytearray) -> dict[str, Any]:
    kind = json_reader.Values.of(request.model.ports)
    document = await _run(len(text), lambda: json_reader.read_document(text, kind))
    if isinstance(text, bytearray):
        text.clear()  # the reservation is about to cover the tensors alone
    return document


def sizer(request: AsyncRequest) -> EncodingBytes:
    return functools.partial(_response_bytes, request.core.settings.max_json_bytes)


def _response_bytes(limit: int, outputs: Described) -> int:
    """The memory for writing the outputs, unless they are past the limit."""
    most = limit // json_writer.TYPICAL_BYTES_PER_VALUE
    if (values := sum([math.prod(shape) for shape, _ in outputs.values()])) > most:
        raise NotAcceptable(
            f"The output has {values:,} values, and JSON is limited to "
            f"{most:,} (--max-json-bytes); ask for a binary one: Accept: application/x-npy "
            "or application/x-safetensors, or binary_data_output under /v2."
        )
    widened = sum([4 * math.prod(shape) for shape, kind in outputs.values() if kind in HALF_TYPES])
    return widened + sum([json_writer.peak_bytes(*each) for each in outputs.values()])


async def render(outputs: Mapping[str, Slot], build: Callable[[], dict[str, Any]]) -> memoryview:
    """The document that `build` makes of these outputs."""
    size = sum([math.prod(slot.shape) for slot in outputs.values()])
    size *= json_writer.TYPICAL_BYTES_PER_VALUE
    return memoryview(await _run(size, lambda: json_writer.write_document(build())))


async def _run(size: int, work: Callable[[], T]) -> T:
    return work() if size <= _INLINE_BYTES else await in_thread(work, _THREADS)


def _whole(text: bytes | bytearray, length: int | None) -> bytes | bytearray:
    if length and len(text) < length:
        raise BadRequest(f"The body ends before the {length:,} bytes of JSON that were announced.")
    return text


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(
            f"The JSON is larger than the limit of {limit:,} bytes (--max-json-bytes); send large "
            "tensors in a binary format: .npy, safetensors, or binary data under /v2."
        )


def _to_parse(request: AsyncRequest, size: int) -> Need:
    return Need(host=json_reader.peak_bytes(size, json_reader.Values.of(request.model.ports)))
