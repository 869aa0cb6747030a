"""SIGHUP at every moment of a real server's life, with clients on every path."""

import re
import signal
import sys
import threading
import time

import numpy as np
import pytest

from grpc_wire import GrpcServer, array_of, model_infer, request_for
from servers import eventually, fusedserve
from wire import output_of, post

pytestmark = pytest.mark.slow

SIGNALLED_AT_THE_FIRST_LIBRARY = """
import os, runpy, sys

def hook(event, arguments):
    if event == "import" and arguments[0] in ("httpx", "numpy", "orjson", "pydantic", "torch"):
        os.kill(os.getpid(), {})

sys.addaudithook(hook)
runpy.run_module("fusedserve", run_name="__main__")
"""


def survives_sighup(server):
    """Not in its first moments, while Python itself is starting."""
    status = (server.proc_folder / "status").read_text()
    masks = re.findall(r"Sig(?:Ign|Cgt):\s+(\w+)", status)
    return any(int(mask, 16) >> (signal.SIGHUP - 1) & 1 for mask in masks)


def hang_up_until_it_exits(server):
    while server.process.poll() is None:
        server.process.send_signal(signal.SIGHUP)
        time.sleep(0.03)


def ask_on_every_path(server, channel, x):
    """Yields each response's revision and output."""
    for options in ({}, {}, {"verify": 1}, {"backend": "reference"}):
        response = post(server, "a", x, params=options)
        yield response.headers["x-model-revision"], output_of(response)
    tensor = {"name": "input", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}
    response = server.http.post("/v2/models/a/infer", json={"inputs": [tensor]})
    (output,) = response.json()["outputs"]
    yield response.headers["x-model-revision"], np.reshape(output["data"], output["shape"])
    response, call = model_infer(channel).with_call(request_for("a", x), 120)
    yield dict(call.trailing_metadata())["x-model-revision"], array_of(response)


def test_a_stream_of_sighups_from_the_start_to_the_exit_harms_nothing(folder):
    server = GrpcServer("--config", folder.config, "--shutdown-delay", 2)
    server.wait_for(lambda: survives_sighup(server))
    threading.Thread(target=hang_up_until_it_exits, args=[server], daemon=True).start()
    with server, server.channel() as channel:
        first = server.http.get("/models/a").json()["revision"]

        def which_are_new():
            for revision, y in ask_on_every_path(server, channel, folder.x):
                np.testing.assert_allclose(y, folder.expected(7 * (revision != first)), atol=0.02)
                yield revision != first

        assert not any(list(which_are_new()))
        folder.save("new", 7)
        folder.weights("new").replace(folder.weights("a"))
        eventually(lambda: all(list(which_are_new())), 120)
        fast = server.metric("fast_path_requests_total")
        assert all(list(which_are_new())) and server.metric("fast_path_requests_total") > fast > 0
        assert server.metric("rollouts_total") == 3

        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert "Not reloading" in server.log and "Traceback" not in server.log


@pytest.mark.parametrize(
    ("command", "number", "code"),
    [("serve", signal.SIGHUP, 2), ("serve", signal.SIGTERM, 0), ("load", signal.SIGTERM, -15)],
)
def test_a_server_handles_signals_before_it_imports_any_library(command, number, code):
    program = [sys.executable, "-c", SIGNALLED_AT_THE_FIRST_LIBRARY.format(int(number))]
    assert fusedserve(command, "--no-such-flag", program=program).returncode == code
