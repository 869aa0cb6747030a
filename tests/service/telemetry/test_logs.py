"""The log gets over a full disk, and the server does without one."""

import json
import resource
import subprocess
import sys
import time

import httpx
import pytest

from cases import POOL
from servers import FUSEDSERVE, Server, eventually, free_port, product_environment
from wire import assert_right, output_of, sample, to_npy

pytestmark = pytest.mark.slow


def test_logging_resumes_when_the_disk_has_room_again():
    with Server("--models", POOL) as server:
        pid = server.process.pid
        unlimited = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        full = len(server.log) + 50  # in the middle of a line
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (full, unlimited[1]))
        during = server.http.get("/models").headers["x-request-id"]
        eventually(lambda: len(server.log) == full)
        time.sleep(0.2)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, unlimited)
        after = server.http.get("/models").headers["x-request-id"]
        eventually(lambda: after in server.log and server.log.endswith("\n"), 10)
        last_two = [json.loads(line)["request_id"] for line in server.log.splitlines()[-2:]]
    assert last_two == [during, after]


@pytest.mark.parametrize("redirection", ["2>&-", "<&- >&- 2>&-"])
def test_it_serves_with_its_standard_streams_closed(redirection):
    port, x = free_port(), sample((1, 64, 2, 2))
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *FUSEDSERVE, "serve"]
    environment = product_environment(FUSEDSERVE_PORT=str(port), FUSEDSERVE_MODELS=POOL)
    with (
        subprocess.Popen([*command, "--shutdown-delay", "0"], env=environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):

        def is_ready():
            assert process.poll() is None
            try:
                return http.get("/health/ready").status_code == 200
            except httpx.TransportError:
                return False

        try:
            eventually(is_ready, 240)
            assert_right(POOL, x, output_of(http.post(f"/infer/{POOL}", content=to_npy(x))))
        finally:
            process.terminate()
        assert process.wait(30) == 0


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_a_requests_line_is_the_one_that_logging_would_give(log_format):
    program = """
import logging, sys
from fusedserve.service.telemetry.logs import configure, log_requests

configure(sys.argv[1], "info")
texts = {"method": "POST", "path": '/%s%d "caf\\xe9"\\n\\u2028', "error": "100%"}
for _ in range(2):
    log_requests(texts, [(0.0, 0.00125, "id-1", 404, 5, 6)])
    logging.root.addHandler(logging.NullHandler())
"""
    done = subprocess.run(
        [sys.executable, "-c", program, log_format], capture_output=True, text=True
    )
    quick, usual = [line.partition("+00:00")[2] for line in done.stderr.splitlines()]
    assert quick == usual and "1.25" in quick


def test_a_librarys_warning_is_one_line_of_json():
    program = """
import warnings
from fusedserve.service.telemetry.logs import configure

configure("json", "info")
warnings.warn("a prototype,\\nand no more")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    (line,) = map(json.loads, done.stderr.splitlines())
    assert line["level"] == "warning" and "a prototype,\nand no more" in line["message"]
