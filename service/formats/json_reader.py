"""Read JSON whose "data" arrays become tensors.

A parser holds the GIL for a whole document, and its lists take ten times the text's memory. So
each array is cut into pieces: the parser reads a piece's numbers, and the brackets and commas
alone give the shape.
"""

import json
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import orjson

from fusedserve.models.signature import Port

from ..errors import BadRequest, Unprocessable, quote
from .layout import MAX_AXES, OVERFLOW, checked_shape

_PIECE_BYTES = 128 * 1024
_MAX_ENVELOPE_BYTES = 256 * 1024
_STRING_AND_ARRAY = re.compile(rb'("(?:[^"\\]|\\.)*+"?)(\s*+:\s*+\[)?', re.DOTALL)
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))
_BLANK_BRACKETS = bytes.maketrans(b"[]", b"  ")
_WHITESPACE = b" \t\r\n"
_SPECIAL = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_OPEN, _CLOSE, _COMMA = b"[],"
_MALFORMED = 'The "data" array is not valid JSON; expected numbers in nested lists.'
_RAGGED = 'The "data" array is ragged: lists at one depth must all have the same length.'


class Values(NamedTuple):
    """How the members of the arrays are read."""

    dtype: str = "float32"
    booleans: bool = False  # whether true and false are 1 and 0

    @classmethod
    def of(cls, ports: Iterable[Port]) -> Self:
        """An id may be past 2**24, where float32 has no odd numbers."""
        dtypes = {port.dtype for port in ports}
        has_integers = any("int" in dtype for dtype in dtypes)
        return cls("float64" if has_integers else "float32", "bool" in dtypes)


FLOATS = Values()


def peak_bytes(size: int, kind: Values = FLOATS) -> int:
    """An upper bound of the memory that reading so much text takes, with the text itself."""
    # Each "0," becomes one value, twice. A piece or the envelope becomes Python objects.
    return (2 + np.dtype(kind.dtype).itemsize) * size + 48 * min(size, _MAX_ENVELOPE_BYTES)


def read_document(text: bytes | bytearray, kind: Values = FLOATS) -> dict[str, Any]:
    """Parse a JSON object, with each array under a "data" key as an `np.ndarray`.

    An array that is a member of an object under "inputs" stands for an object with that array as
    its "data".
    """
    encoding = json.detect_encoding(bytes(text[:4]))
    arrays: list[np.ndarray] = []

    def restore(members: dict[str, Any]) -> dict[str, Any]:
        if isinstance(members.get("data"), list):
            members["data"] = arrays[members["data"][0]]
        return members

    try:
        if not encoding.startswith("utf-8"):
            text = text.decode(encoding).encode()
        document = json.loads(_lift_arrays(text, arrays, kind), object_hook=restore)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')}, {_place(error)}"
        raise BadRequest(f"The body is not valid JSON: {problem}.") from None
    except RecursionError:
        raise BadRequest("The JSON is nested too deeply.") from None
    except ValueError:
        raise BadRequest("The body is not valid JSON text.") from None
    if not isinstance(document, dict):
        raise BadRequest('The JSON must be an object, such as {"data": [[1, 2]]}.')
    return document


def tensors_of(document: dict[str, Any], names: list[str]) -> dict[str, np.ndarray]:
    """A model's inputs, from under "inputs". Its only input may have any name, or stand alone."""
    given = document.get("inputs")
    if len(names) == 1 and ("data" in document or not isinstance(given, dict)):
        return {names[0]: tensor_of(document)}
    if not isinstance(given, dict):
        example = ", ".join(f'"{name}": [[...]]' for name in names)
        raise Unprocessable(f'The model takes its inputs by name: {{"inputs": {{{example}}}}}.')
    if len(given) == len(names) == 1:
        given = dict(zip(names, given.values(), strict=True))
    if given.keys() != set(names):
        raise Unprocessable(f"The JSON has the inputs {quote(list(given))}; expected {names}.")
    tensors = {}
    for name, members in given.items():
        try:
            tensors[name] = tensor_of(members if isinstance(members, dict) else {})
        except (BadRequest, Unprocessable) as error:
            raise type(error)(f"In the input {name!r}: {error}") from None
    return tensors


def tensor_of(members: dict[str, Any]) -> np.ndarray:
    """The "data" member, in the shape of the "shape" member if there is one."""
    sizes = members.get("shape")
    if isinstance(sizes, list):  # JSON has one kind of number, and some writers spell 2 as 2.0
        sizes = [int(n) if isinstance(n, float) and n.is_integer() else n for n in sizes]
    shape = None if sizes is None else checked_shape(sizes)
    data = members.get("data")
    if not isinstance(data, np.ndarray):
        raise BadRequest('The JSON needs a "data" array: nested, or flat beside a "shape".')
    if shape is None or shape == data.shape:
        return data
    if data.ndim > 1 or data.size != math.prod(shape):
        raise Unprocessable(
            f'The "data" has shape {list(data.shape)}, but "shape" says {list(shape)}.'
        )
    if data.size == 0 and math.prod(filter(None, shape)) > 2**48:  # more than NumPy can shape
        raise Unprocessable(f"The input has shape {list(shape)}, expected one with no empty axis.")
    return data.reshape(shape)


def _place(error: json.JSONDecodeError) -> str:
    """By what stands there: with the arrays lifted out, lines and columns have moved."""
    word = _word_at(error.doc, error.pos)
    return f"at {quote(word)}" if word else "at its end"


def _word_at(text: str, position: int) -> str:
    before = re.split(r"[^\w.+-]", text[max(0, position - 20) : position])[-1]
    after = re.match(r"\S?[^\s,\[]*", text[position : position + 20])
    return before + (after[0] if after else "")


def _lift_arrays(text: bytes | bytearray, arrays: list[np.ndarray], kind: Values) -> bytes:
    """Move each "data" array to `arrays`, and return the text with its index in its place."""
    envelope, copied, position = bytearray(), 0, 0
    depth, in_inputs = 0, False  # of objects
    while match := _STRING_AND_ARRAY.search(
        text, position, copied + _MAX_ENVELOPE_BYTES - len(envelope)
    ):
        between, position = text[position : match.start()], match.end()
        depth += between.count(b"{") - between.count(b"}")
        if depth == 1:
            in_inputs = match[1] == b'"inputs"' and not match[2]
        is_bare = in_inputs and depth == 2
        if match[2] and (is_bare or (len(match[1]) < 32 and json.loads(match[1]) == "data")):
            stand_in = b'{"data":[%d]}' if is_bare else b"[%d]"
            envelope += text[copied : position - 1] + stand_in % len(arrays)
            array, position = _read_array(text, position - 1, kind)
            arrays.append(array)
            copied = position
    if len(envelope) + len(text) - copied > _MAX_ENVELOPE_BYTES:
        raise BadRequest(
            f'The JSON has over {_MAX_ENVELOPE_BYTES:,} bytes outside "data"; expected an object '
            'such as {"data": [[1, 2]]}.'
        )
    return bytes(envelope + text[copied:])


def _read_array(text: bytes | bytearray, start: int, kind: Values) -> tuple[np.ndarray, int]:
    punctuation = bytearray()
    values: list[np.ndarray] = []
    depth, size = 0, 1024  # a short first piece keeps many small arrays cheap
    while True:
        piece = bytes(text[start : start + size])
        characters = np.frombuffer(piece, np.uint8)
        steps = (characters == _OPEN).view(np.int8) - (characters == _CLOSE).view(np.int8)
        depths = steps.cumsum(dtype=np.int32) + depth
        closed = np.flatnonzero(depths == 0)
        end = int(closed[0]) + 1 if closed.size else piece.rfind(b",")
        if depths[: end if end > 0 else None].max(initial=0) > MAX_AXES:
            raise BadRequest(f'The "data" array is nested more than {MAX_AXES} deep.')
        if end < 0 and size == _PIECE_BYTES:
            raise BadRequest(_MALFORMED)
        size = _PIECE_BYTES
        if end < 0:
            continue
        piece = piece[:end]
        _check_brackets_enclose_values(piece)
        punctuation += piece.translate(None, _NOT_PUNCTUATION)
        numbers = piece.translate(_BLANK_BRACKETS)
        if kind.booleans:
            numbers = numbers.replace(b"true", b" 1 ").replace(b"false", b" 0 ")
        if closed.size and not values and not numbers.translate(None, _WHITESPACE + b","):
            *outer, innermost = _shape_of(punctuation)
            if innermost == 1:  # no comma inside any of the empty lists
                return np.empty((*outer, 0), kind.dtype), start + end
        values.append(_read_numbers(numbers, kind.dtype))
        if closed.size:
            shape = _shape_of(punctuation)  # whose copies are gone before the values are joined
            return np.concatenate(values).reshape(shape), start + end
        punctuation += b","
        start, depth = start + end + 1, int(depths[end])


def _check_brackets_enclose_values(piece: bytes) -> None:
    characters = np.frombuffer(piece.translate(None, _WHITESPACE), np.uint8)
    before, after = characters[:-1], characters[1:]
    late_open = (after == _OPEN) & (before != _OPEN) & (before != _COMMA)
    early_close = (before == _CLOSE) & (after != _CLOSE) & (after != _COMMA)
    if late_open.any() or early_close.any():
        raise BadRequest(_MALFORMED)


def _read_numbers(numbers: bytes, dtype: str) -> np.ndarray:
    listed = b"[%s]" % numbers
    try:
        if not numbers.translate(None, b"0123456789+-.eE," + _WHITESPACE):
            values = orjson.loads(listed)
        else:
            values = _read_with_special_values(listed)
    except (ValueError, RecursionError):
        try:
            values = _read_with_special_values(listed)  # which tells 1e999 from a typo
        except json.JSONDecodeError as error:
            word = _word_at(error.doc[:-1], error.pos)
            raise BadRequest(_MALFORMED + (f" It has {quote(word)}." if word else "")) from None
        except (ValueError, RecursionError):
            raise BadRequest(_MALFORMED) from None
    if not values:
        raise BadRequest(_MALFORMED)
    try:
        with np.errstate(over="raise", under="ignore"):
            return np.array(values, np.float64).astype(dtype, copy=False)
    except FloatingPointError:
        raise Unprocessable(OVERFLOW.format("float32")) from None


def _read_with_special_values(listed: bytes) -> list[float]:
    values = json.loads(listed, parse_int=float, parse_constant=str)
    for index, value in enumerate(values):
        if isinstance(value, str) and value in _SPECIAL:
            values[index] = _SPECIAL[value]
        elif not isinstance(value, float):
            raise Unprocessable(
                'The "data" array holds a null, boolean, string or object; expected numbers, '
                '"NaN", "Infinity" or "-Infinity".'
            )
        elif math.isinf(value):
            raise Unprocessable(OVERFLOW.format("float32"))
    return list(values)


def _shape_of(punctuation: bytearray) -> tuple[int, ...]:
    """Take each axis from the first list at its depth, then check that all lists agree."""
    axes = len(punctuation[: MAX_AXES + 1]) - len(punctuation[: MAX_AXES + 1].lstrip(b"["))
    shape: list[int] = []
    expected = b""
    for level in range(1, axes + 1):
        length = punctuation.find(b"]" * level) + level - (axes - level)
        shape.insert(0, max(1, (length - 1) // (len(expected) + 1)))
        expected = b"[%s%s]" % ((expected + b",") * (shape[0] - 1), expected)
    if expected != punctuation:
        raise Unprocessable(_RAGGED)
    return tuple(shape)
