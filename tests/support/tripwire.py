"""The real command line, in which any one function of the service can be made to fail once.

The test connects to the Unix socket that TRIPWIRE names. It sends a function's name to arm that
one, or None to disarm, and gets back the functions that have run since its last message.
"""

import functools
import importlib
import inspect
import os
import pkgutil
import sys
import threading
from multiprocessing.connection import Listener

import emulated_graphs

PACKAGE = "fusedserve.service"
# Not steps of a request: what cleans up after one, and what runs beside them all.
SPARED = {
    "Ticket.__exit__", "Ticket.close", "Ticket._release", "Engine.withdraw", "Engine.complete",
    "Upload.close", "BorrowedSocket.close", "DirectProtocol.connection_lost", "Request.__exit__",
    "Request.close", "_FramedProtocol.connection_made", "Runtime.run", "Engine._serve",
    "DirectProtocol.__init__",  # the event loop calls it before it accepts the connection
}  # fmt: skip
WITHIN_SPARED = "Runner.run"
# They only lead to a request's clean-up. What they call is not spared.
SPARED_ALONE = {
    "Replayer._poll",
    "Request._end",
    "Request._stop_job",
    "Request.__enter__",
    "FastRequest._conclude",
    "FastRequest._send_directly",
    "FastRequest.close",
    "FastRequest.__exit__",
    "DirectProtocol.end_response",
}

armed, seen = [], {}


def is_spared(name):
    if name in SPARED_ALONE:
        return True
    frame = sys._getframe()
    while frame and name != WITHIN_SPARED and name not in SPARED:
        name, frame = frame.f_code.co_qualname, frame.f_back
    return name in SPARED


def wired(function):
    name = f"{function.__module__.removeprefix(PACKAGE)}:{function.__qualname__}"

    @functools.wraps(function)
    def step(*args, **kwargs):
        if (name not in seen or name in armed) and not is_spared(function.__qualname__):
            seen[name] = None
            if name in armed:
                armed.clear()
                raise RuntimeError(f"planted in {name}")
        return function(*args, **kwargs)

    return step


def plant():
    found = pkgutil.walk_packages(importlib.import_module(PACKAGE).__path__, f"{PACKAGE}.")
    modules = [importlib.import_module(info.name) for info in found]
    classes = {
        value
        for module in modules
        for value in vars(module).values()
        if type(value) is type and value.__module__ == module.__name__
    }
    for owner in (*modules, *classes):
        if not owner.__name__.endswith((".app", "_App", ".server", "_Server", ".logs", "_Handler")):
            for name, value in list(vars(owner).items()):
                if inspect.isfunction(value) and value.__module__.startswith(PACKAGE):
                    setattr(owner, name, wired(value))


def obey(listener):
    with listener.accept() as test:
        while True:
            armed[:] = filter(None, [test.recv()])
            steps = list(seen)
            seen.clear()  # before the reply, on which the test's next request starts
            test.send(steps)


if __name__ == "__main__":
    from fusedserve.cli import main

    emulated_graphs.emulate_without_a_gpu()
    plant()
    threading.Thread(target=obey, args=(Listener(os.environ["TRIPWIRE"]),), daemon=True).start()
    sys.exit(main())
