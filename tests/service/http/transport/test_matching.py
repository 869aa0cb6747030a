"""What a connection's matcher remembers never changes what it reads."""

import json
import random

import pytest

from fusedserve.service.http.transport.matching import Incomplete, RequestMatcher

from wire import request_head

VALUES = bytes(64)


def v2(*headers, v2_id=None):
    text = json.dumps({"inputs": []} | ({} if v2_id is None else {"id": v2_id})).encode()
    length = f"Inference-Header-Content-Length: {len(text)}"
    head = request_head("/v2/models/m/infer", len(text) + len(VALUES), *headers, length)
    return head + text + VALUES


def with_new_ids(chance, has_v2_id):
    def word():
        return chance.randbytes(chance.randint(0, 9)).hex()

    return v2(
        f"X-Request-ID: {word()}{' ' * chance.randint(0, 1)}",
        "Authorization: Bearer sesame",
        f"traceparent:\t{word()}",
        f"X-Forwarded-For: {word()}",
        v2_id=chance.randbytes(3).hex() if has_v2_id else None,
    )


def outcome(matcher, data):
    try:
        return matcher.match(data)
    except Incomplete:
        return "incomplete"


@pytest.mark.parametrize("has_v2_id", [False, True])
def test_a_damaged_repeat_is_read_as_on_a_new_connection(has_v2_id):
    chance, matcher = random.Random(0), RequestMatcher()
    pieces = [b"", b"\r", b"\n", b"\r\n", b"\r\nExpect: x", b"\0", b'"', b"\\", b"7", b"\xff", b" "]
    for _ in range(3000):
        for _ in range(3):
            data = with_new_ids(chance, has_v2_id)
            assert matcher.match(data) == RequestMatcher().match(data) is not None
        at = chance.randrange(len(data) - len(VALUES))
        damaged = data[:at] + chance.choice(pieces) + data[at + chance.randint(0, 1) :]
        damaged = damaged[: chance.choice([None, None, None, at])]
        assert outcome(matcher, damaged) == outcome(RequestMatcher(), damaged), damaged


@pytest.mark.parametrize("has_v2_id", [False, True])
def test_new_ids_need_no_parsing(has_v2_id, monkeypatch):
    chance, matcher = random.Random(1), RequestMatcher()
    requests = [with_new_ids(chance, has_v2_id) for _ in range(20)]
    expected = [RequestMatcher().match(data) for data in requests]
    found = [matcher.match(data) for data in requests[:2]]
    monkeypatch.delattr("fusedserve.service.http.transport.matching._read_head")
    assert found + [matcher.match(data) for data in requests[2:]] == expected
