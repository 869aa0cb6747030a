"""The gRPC server. It runs on the same event loop as the HTTP one."""

import grpc
import torch

from ..memory.budgets import budget
from ..runtime import Runtime, StartupError
from ..telemetry.logs import log
from . import health, methods
from .calls import Calls
from .limits import Limits, server_options

_FOR_EVER_SECONDS = 10**7  # since a grace of None cancels the calls at once
_BUDGET_SHARE = 4  # grpcio's buffers take one part in this many of the host budget


class GrpcServer:
    """Make it on the event loop, before the models load: grpcio fixes its limits as it starts."""

    def __init__(self, runtime: Runtime, host: str, port: int) -> None:
        settings = runtime.settings
        runtime.grpc_bytes = budget(settings, torch.device("cpu")).host // _BUDGET_SHARE
        limits = Limits.within(runtime.grpc_bytes, settings)
        self._calls = Calls(runtime, limits, port)
        self._server = grpc.aio.server(options=server_options(limits, settings))
        for service in (methods, health):
            handlers = {
                name: self._calls.handler(f"/{service.SERVICE}/{name}", method)
                for name, method in service.METHODS.items()
            }
            generic = grpc.method_handlers_generic_handler(service.SERVICE, handlers)
            self._server.add_generic_rpc_handlers([generic])
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._listen(address, runtime)
        log.info("Serving gRPC on %s", address, extra={"fields": {"message_bytes": limits.message}})

        gauge, room = runtime.metrics.add_gauge, self._calls.intake.room
        small_room = self._calls.intake.small_room
        gauge("queue_depth", "", lambda: len(room.waiting) + len(small_room.waiting), queue="grpc")
        about = "Memory for gRPC messages on their way in, and the largest such message."
        gauge("grpc_bytes", about, lambda: room.used, kind="used")
        gauge("grpc_bytes", about, lambda: limits.buffered, kind="budget")
        gauge("grpc_bytes", about, lambda: limits.message, kind="message")

    async def start(self) -> None:
        await self._server.start()

    async def drain(self) -> None:
        """Take no more calls, and wait for the open ones until cancelled."""
        self._calls.stopping.set()
        await self._server.stop(grace=_FOR_EVER_SECONDS)

    def _listen(self, address: str, runtime: Runtime) -> None:
        chain, key = runtime.settings.tls_cert, runtime.settings.tls_key
        try:
            if chain:
                pair = (key or chain).read_bytes(), chain.read_bytes()
                self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                self._server.add_insecure_port(address)
        except RuntimeError:  # which names no cause
            cause = "cannot use the TLS certificate or key, or " * bool(chain)
            raise StartupError(f"gRPC {cause}cannot listen on {address}.") from None
