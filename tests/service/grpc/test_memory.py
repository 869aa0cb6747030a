"""Floods, and peers that are slow or silent, against a small memory budget."""

import collections
import contextlib
import math
import queue
import signal
import socket
import statistics
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2_grpc

from cases import CLAMP_GELU, POOL
from grpc_wire import (
    SERVICE,
    BarePeer,
    GrpcServer,
    array_of,
    health_of,
    model_infer,
    refusal,
    request_for,
    tensor,
)
from servers import eventually
from wire import assert_right, sample

pytestmark = pytest.mark.slow

BUDGET = 256 * 2**20
LARGEST = BUDGET // 16
MOST_STREAMS = 170
SMALL = sample((1, 64, 2, 2))
CHECK = "/grpc.health.v1.Health/Check"
PROBE_SECONDS = 0.25
HEADERS, END_HEADERS, WINDOW_UPDATE = 1, 4, 8  # of HTTP/2
FLAGS = ("--models", f"{POOL},{CLAMP_GELU}", "--max-inflight-bytes", BUDGET)


@pytest.fixture(scope="module")
def limited():
    # Longer than any test, so that what frees the room is never a timeout.
    with GrpcServer(*FLAGS, "--transfer-timeout", 600, "--queue-timeout", 60) as running:
        with running.channel() as channel:
            model_infer(channel)(request_for(POOL, sample((1, 64, 64, 64))))
        running.memory_at_rest = running.memory()
        yield running
        assert [event for event in running.events() if event["level"] == "error"] == []


def assert_serves(server, x=SMALL):
    with server.channel() as channel:
        assert health_of(channel) == "SERVING"
        assert_right(POOL, x, array_of(model_infer(channel)(request_for(POOL, x), timeout=100)))


def wait_until_empty(server):
    server.wait_until_idle()
    eventually(lambda: server.metric("grpc_bytes", kind="used") == 0)


def test_grpcs_buffers_come_out_of_the_budget(limited):
    assert limited.metric("budget_bytes", memory="host") == BUDGET * 3 // 4
    assert limited.metric("grpc_bytes", kind="message") == LARGEST


def test_a_message_past_the_limit_is_refused_unread(limited):
    with BarePeer(limited) as peer:
        peer.announce(LARGEST + 1)
        assert str(LARGEST).encode() in peer.until_ended()
    with limited.channel() as channel:
        assert str(LARGEST) in refusal(
            "RESOURCE_EXHAUSTED", model_infer(channel), bytes(LARGEST + 1)
        )
        options = {"compression": grpc.Compression.Gzip}
        words = refusal("RESOURCE_EXHAUSTED", model_infer(channel), bytes(LARGEST + 1), **options)
    assert f"{LARGEST:,}" in words
    wait_until_empty(limited)


def largest_request():
    return request_for(POOL, np.zeros((15, 64, 64, 64), np.float32)).SerializeToString()


@pytest.mark.parametrize(
    ("path", "compression", "channels"),
    [
        (SERVICE + "ModelInfer", None, 48),
        (SERVICE + "ModelInfer", None, 1),
        (SERVICE + "ModelInfer", grpc.Compression.Gzip, 48),
        (CHECK, None, 48),
    ],
    ids=["plain", "one connection", "compressed", "as probes"],
)
def test_a_flood_stays_within_the_budget(limited, path, compression, channels):
    """48 messages of nearly the largest size are three times the budget."""
    message = largest_request()
    limited.reset_peak_memory()
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(limited.channel()) for _ in range(channels)]
        calls = [
            opened[n % channels].unary_unary(path).future(message, compression=compression)
            for n in range(48)
        ]
        probe = stack.enter_context(limited.channel())
        while not all(call.done() for call in calls):
            assert health_of(probe) == "SERVING"
            assert limited.http.get("/health/ready").status_code == 200
            time.sleep(0.1)
        codes = [call.code().name for call in calls]
    growth = limited.memory("VmHWM") - limited.memory_at_rest
    print(f"{growth / BUDGET:.2f} of the budget", collections.Counter(codes))
    assert growth <= 1.2 * BUDGET
    expected = "OK" if path.endswith("Infer") else "RESOURCE_EXHAUSTED"
    assert expected in codes and set(codes) <= {expected, "UNAVAILABLE", "DEADLINE_EXCEEDED"}
    wait_until_empty(limited)
    assert_serves(limited)


BLOCKS_ON_A_SIGNAL = """
import pathlib, signal, sys, time
from fusedserve.cli import main

def block(*_):  # on the event loop's thread
    marker.touch()
    while marker.exists():
        time.sleep(0.02)

marker = pathlib.Path(sys.argv.pop(1))
signal.signal(signal.SIGUSR1, block)
sys.exit(main())
"""


def test_a_flood_of_probes_stays_within_the_budget_while_the_event_loop_is_blocked(tmp_path):
    """grpcio's threads go on receiving every message that the server has asked for."""
    blocked, message = tmp_path / "blocked", bytes(LARGEST)
    program = [sys.executable, "-c", BLOCKS_ON_A_SIGNAL, str(blocked)]
    with GrpcServer(*FLAGS, program=program) as server, contextlib.ExitStack() as stack:
        assert_serves(server)
        at_rest = server.memory()
        server.reset_peak_memory()
        peers = [stack.enter_context(BarePeer(server, CHECK)) for _ in range(48)]
        for peer in peers:
            peer.announce(LARGEST)
        assert_serves(server)  # so it has seen the calls before this one
        server.process.send_signal(signal.SIGUSR1)
        eventually(blocked.exists)
        with ThreadPoolExecutor(len(peers)) as threads:
            wait([threads.submit(peer.upload, message) for peer in peers], timeout=20)
            blocked.unlink()
        for peer in peers:
            peer.until_ended()
        growth = server.memory("VmHWM") - at_rest
        print(f"{growth / BUDGET:.2f} of the budget")
        assert growth <= 1.2 * BUDGET
        wait_until_empty(server)
        assert_serves(server)


@pytest.mark.parametrize("path", [CHECK, SERVICE + "ModelInfer"], ids=["probes", "inference"])
@pytest.mark.parametrize("sent", [0, 60_000], ids=["silent", "stalled"])
def test_a_probe_is_prompt_behind_calls_that_do_not_finish(limited, path, sent):
    def seconds_to_probe(channel):
        with contextlib.ExitStack() as stack:
            for peer in [stack.enter_context(BarePeer(limited, path)) for _ in range(50)]:
                peer.announce(LARGEST)
                peer.upload(bytes(sent))
            started = time.monotonic()
            assert health_of(channel) == "SERVING"
            return time.monotonic() - started

    with limited.channel() as channel:
        assert statistics.median(seconds_to_probe(channel) for _ in range(5)) < PROBE_SECONDS
    wait_until_empty(limited)


class CloggedPeer(BarePeer):
    """It lets the server send all of a response, reads none of it, and opens further calls."""

    def clog(self, message):
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        for stream in (0, 1):
            self._send(WINDOW_UPDATE, 0, stream, struct.pack(">I", 2**30))
        self.announce(len(message))
        self.upload(message)
        eventually(lambda: len(self._socket.recv(2**14, socket.MSG_PEEK)) == 2**14)

    def open_silent_probe(self, stream):
        headers = {":method": "POST", ":scheme": "http", ":path": CHECK, ":authority": "test"}
        headers |= {"te": "trailers", "content-type": "application/grpc"}
        fields = ((name.encode(), value.encode()) for name, value in headers.items())
        block = b"".join(b"\0%c%s%c%s" % (len(a), a, len(b), b) for a, b in fields)
        self._send(HEADERS, END_HEADERS, stream, block)
        self._windows += [math.inf] * 2  # calls have odd numbers, and this one uploads nothing


@pytest.mark.parametrize("clogs_first", [True, False])
def test_a_peer_that_reads_nothing_keeps_no_turn_from_a_probe(limited, clogs_first):
    """A refusal cannot reach it, so its reads never end."""
    message = request_for(CLAMP_GELU, sample((2, 64, 32, 32))).SerializeToString()
    with CloggedPeer(limited) as peer, limited.channel() as channel:
        steps = [lambda: peer.clog(message), lambda: [peer.open_silent_probe(n) for n in (3, 5)]]
        for step in steps if clogs_first else reversed(steps):
            step()
            time.sleep(0.3)
        started = time.monotonic()
        assert channel.unary_unary(CHECK)(b"", timeout=10)
        print(f"a probe in {time.monotonic() - started:.3f} s")
    wait_until_empty(limited)


def test_a_burst_of_probes_is_answered_in_full(limited):
    with contextlib.ExitStack() as stack:
        checks = [stack.enter_context(limited.channel()).unary_unary(CHECK) for _ in range(8)]
        calls = [check.future(b"", timeout=60) for _ in range(100) for check in checks]
        assert {call.code().name for call in calls} == {"OK"}


def test_a_late_probe_keeps_its_turn_while_no_other_needs_it(limited):
    with BarePeer(limited, CHECK) as late:
        time.sleep(0.3)
        assert_serves(limited)
        message = health_pb2.HealthCheckRequest(service="other").SerializeToString()
        late.announce(len(message))
        late.upload(message)
        assert b"Unknown service" in late.until_ended()


def test_idle_streams_and_silent_calls_take_no_room(limited):
    with contextlib.ExitStack() as stack:
        answers = queue.Queue()
        clients = [stack.enter_context(limited.client()) for _ in range(12)]
        for client in clients:
            client.start_stream(lambda result, error: answers.put(result or error))
        for _ in range(50):
            stack.enter_context(BarePeer(limited)).announce(LARGEST)
        assert_serves(limited, sample((8, 64, 64, 64)))
        for client in clients:
            client.async_stream_infer(POOL, [tensor(SMALL)])
            assert_right(POOL, SMALL, answers.get(timeout=60).as_numpy("output"))
    wait_until_empty(limited)


def test_calls_that_never_end_are_limited_in_number(limited):
    def watch(channel):
        return health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())

    with limited.channel() as full, limited.channel() as other:
        watches = [watch(full) for _ in range(MOST_STREAMS)]
        assert {next(each).status for each in watches} == {health_pb2.HealthCheckResponse.SERVING}
        assert "overloaded" in refusal("UNAVAILABLE", next, watch(other))
        streamed = service_pb2_grpc.GRPCInferenceServiceStub(other).ModelStreamInfer
        (answer,) = streamed(iter([request_for(POOL, SMALL)]))
        assert_right(POOL, SMALL, array_of(answer.infer_response))

        def is_let_in():
            with contextlib.suppress(grpc.RpcError):
                return next(watch(other))

        watches.pop().cancel()
        eventually(is_let_in)


def test_a_stream_whose_client_reads_nothing_and_leaves_keeps_no_memory(limited):
    message = request_for(CLAMP_GELU, sample((1, 64, 32, 32))).SerializeToString()
    with BarePeer(limited, SERVICE + "ModelStreamInfer") as peer:
        for _ in range(8):
            peer.announce(len(message))
            peer.upload(message)
        eventually(lambda: limited.metric("requests_in_flight") == 8)
        assert_serves(limited)
    wait_until_empty(limited)


def test_uploads_that_stall_halfway_make_way(limited):
    def stall(peer):
        peer.announce(LARGEST)
        peer.upload(bytes(LARGEST // 2))

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(5) as threads:
        list(threads.map(stall, [stack.enter_context(BarePeer(limited)) for _ in range(5)]))
        assert_serves(limited)
    assert limited.metric("refusals_total", reason="slow_upload")
    wait_until_empty(limited)


def test_a_transfer_that_stalls_times_out():
    with GrpcServer(*FLAGS, "--transfer-timeout", 2) as server:
        message = request_for(CLAMP_GELU, sample((1, 64, 32, 32))).SerializeToString()
        with BarePeer(server) as uploading, BarePeer(server) as not_reading:
            uploading.announce(1000)
            not_reading.announce(len(message))
            not_reading.upload(message)
            assert b"stalled" in uploading.until_ended()
            eventually(lambda: server.metric("disconnects_total") == 1)
            wait_until_empty(server)
        assert server.metric("requests_total", status="408") == 1
        assert all(event["level"] != "error" for event in server.events())
