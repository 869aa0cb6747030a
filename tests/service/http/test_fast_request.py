"""Requests of one kind that wait together share a job, and each keeps its own response."""

import contextlib
import json
import signal
import socket
import struct

import numpy as np
import pytest

from cases import MIN_SUM
from emulated_graphs import PROGRAM, replays
from servers import Server, eventually, product_environment
from wire import assert_right, read_response, request_head, sample

pytestmark = pytest.mark.slow

SHAPE, CLIENTS = (1, 64, 3, 2), 6
INPUTS = [sample(SHAPE, seed) for seed in range(CLIENTS)]


def encoded(index):
    x = INPUTS[index]
    tensor = {"name": "input", "shape": SHAPE, "datatype": "FP32"}
    tensor["parameters"] = {"binary_data_size": x.nbytes}
    message = {"id": "v" * index, "inputs": [tensor], "parameters": {"binary_data_output": True}}
    text = json.dumps(message).encode()
    headers = (f"Inference-Header-Content-Length: {len(text)}", f"X-Request-ID: client-{index}")
    head = request_head(f"/v2/models/{MIN_SUM}/infer", len(text) + x.nbytes, *headers)
    return head + text + x.tobytes()


def check(index, response):
    end = int(response.headers["inference-header-content-length"])
    message = json.loads(response.content[:end])
    assert (message["id"], response.headers["x-request-id"]) == ("v" * index, f"client-{index}")
    y = np.frombuffer(response.content[end:], np.float32).reshape(message["outputs"][0]["shape"])
    assert_right(MIN_SUM, INPUTS[index], y)


@contextlib.contextmanager
def all_at_once(server):
    """The server is stopped while they are sent, so that it reads them in one turn."""
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(server.connect()) for _ in INPUTS]
        for connection in connections:  # until all have been accepted
            connection.sendall(b"GET /health/live HTTP/1.1\r\nHost: test\r\n\r\n")
            response_on(connection)
        server.process.send_signal(signal.SIGSTOP)
        try:
            for index, connection in enumerate(connections):
                connection.sendall(encoded(index))
        finally:
            server.process.send_signal(signal.SIGCONT)
        yield connections


def response_on(connection):
    with connection.makefile("rb") as reader:
        return read_response(reader)


def round_trip(server):
    with all_at_once(server) as connections:
        responses = list(map(response_on, connections))
    for index, response in enumerate(responses):
        check(index, response)
    return responses


@pytest.fixture(scope="module")
def trigger(tmp_path_factory):
    (path := tmp_path_factory.mktemp("graphs") / "fault").touch()
    return path


@pytest.fixture(scope="module")
def server(trigger):
    flags = ("--models", MIN_SUM, "--device", "cpu", "--verify-rate", 1)
    environment = product_environment(GRAPH_FAULT=str(trigger))
    with Server(*flags, program=PROGRAM, env=environment) as running:

        def is_one_replay():
            before = replays(running, MIN_SUM)
            timings = [each.headers["server-timing"] for each in round_trip(running)]
            joined = sum("admit;dur=0.000" in timing for timing in timings)
            return (replays(running, MIN_SUM), joined) == (before + 1, CLIENTS - 1)

        eventually(is_one_replay, 120)
        yield running


def test_each_is_counted_timed_and_verified(server):
    def counts():
        server.wait_until_idle()
        names = ("fast_path_requests_total", "batch_requests_sum", "batch_rows_sum")
        checks = ("verifications_total", "skipped_verifications_total")
        return np.array([*map(server.metric, names), sum(map(server.metric, checks))])

    before = counts()
    for response in round_trip(server):
        timing = dict(each.split(";dur=") for each in response.headers["server-timing"].split(", "))
        assert 0 <= float(timing["queue"]) <= float(timing["total"])
    assert list(counts() - before) == [CLIENTS] * 4
    assert server.metric("verifications_total", outcome="failed") == 0
    assert server.metric("verifications_total") > CLIENTS


@pytest.mark.parametrize("leaver", [0, 3])
def test_one_may_leave_while_the_others_wait(server, trigger, leaver):
    before = server.metric("disconnects_total")
    trigger.write_text("hang")
    try:
        with all_at_once(server) as connections:
            eventually(lambda: server.metric("requests_in_flight") == CLIENTS)
            reset = struct.pack("ii", 1, 0)
            connections[leaver].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
            connections[leaver].close()
            server.http.get("/health")  # by when it has seen that
            trigger.write_text("")
            for index in set(range(CLIENTS)) - {leaver}:
                check(index, response_on(connections[index]))
    finally:
        trigger.write_text("")
    server.wait_until_idle()
    assert server.metric("disconnects_total") == before + 1
