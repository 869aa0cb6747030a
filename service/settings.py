"""Every setting of `fusedserve serve`. Each is a flag and a FUSEDSERVE_ environment variable."""

import ipaddress
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    FilePath,
    SecretStr,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from fusedserve.kernels.backends import BACKEND_OPTIONS, BackendOption

MIB, GIB = 2**20, 2**30


def _split_names(value: object) -> object:
    if not isinstance(value, str):
        return value
    names = tuple(dict.fromkeys(name.strip() for name in value.split(",") if name.strip()))
    return () if names == ("all",) else names


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


Names = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_names)]
Bytes = Annotated[ByteSize, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="FUSEDSERVE_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    host: str = Field(default="127.0.0.1", description="address to listen on")
    port: int = Field(
        default=8000, ge=0, le=65535, description="port to listen on; 0 picks a free one"
    )
    grpc_port: int | None = Field(
        default=None, ge=0, le=65535, description="port to serve gRPC on too; 0 picks a free one"
    )
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N")
    backend: BackendOption = Field(default="auto", description=", ".join(BACKEND_OPTIONS))
    dtype: Literal["float32", "float16", "bfloat16"] | None = Field(
        default=None, description="float32, float16 or bfloat16, for the built-in models"
    )
    models: Names = Field(default=(), description="comma-separated models to serve (default: all)")
    config: Path | None = Field(
        default=None, description="TOML file of models to serve (default: the built-in ones)"
    )
    weights: Path | None = Field(
        default=None,
        description="folder of <model>.safetensors or <model>.pt (default: demo weights)",
    )
    cache_dir: Path | None = Field(
        default=None, description="folder for compiled kernels (default: ~/.cache/fusedserve)"
    )
    recheck: bool = Field(
        default=False, description="check your own models again, even if they have passed before"
    )
    keep_going: bool = Field(
        default=False, description="serve the other models if one fails at start"
    )

    verify_rate: float = Field(
        default=0, ge=0, le=1, description="share of responses to check afterwards, such as 0.01"
    )
    on_mismatch: Literal["log", "reference"] = Field(
        default="log", description="log, or reference: also serve the reference from then on"
    )
    mismatch_dir: Path | None = Field(
        default=None, description="folder to save mismatches in, for `fusedserve check` to replay"
    )
    max_mismatch_bytes: Bytes = Field(
        default=ByteSize(GIB), description="most that the cases in that folder may take"
    )

    max_body_bytes: Bytes = Field(
        default=ByteSize(4 * GIB + MIB), description="largest request body, after decompression"
    )
    max_json_bytes: Bytes = Field(
        default=ByteSize(64 * MIB), description="largest JSON body or response"
    )
    max_inflight_bytes: Bytes | None = Field(
        default=None, description="host memory for requests (default: from the container's limit)"
    )
    max_device_bytes: Bytes | None = Field(
        default=None, description="GPU memory for requests (default: 80% of what is free at start)"
    )
    max_graph_bytes: Annotated[ByteSize, Field(ge=0)] = Field(
        default=ByteSize(2 * GIB),
        description="the part of that for CUDA graphs, at most an eighth; 0 turns them off",
    )
    max_queue: int = Field(default=128, ge=0, description="requests that may wait for memory")
    queue_timeout: Seconds = Field(
        default=10, description="seconds to wait for memory before a 503"
    )
    transfer_timeout: Seconds = Field(
        default=20, description="seconds that an upload or a response may stall"
    )
    min_transfer_rate: Bytes = Field(
        default=ByteSize(64 * 1024),
        description="bytes per second below which a transfer is stalling",
    )
    request_timeout: Seconds = Field(
        default=600, description="seconds from the end of an upload to its response, before a 504"
    )
    hang_timeout: Seconds | None = Field(
        default=None,
        description="seconds after which one engine step counts as hung, and the process exits "
        "(default: 60 on a GPU, 900 on a CPU)",
    )
    shutdown_delay: float = Field(
        default=2, ge=0, allow_inf_nan=False, description="seconds to keep serving after SIGTERM"
    )
    drain_timeout: int = Field(
        default=60, gt=0, description="seconds then allowed for open requests"
    )

    api_key: SecretStr | None = Field(
        default=None, description="bearer token that requests must carry"
    )
    api_key_file: FilePath | None = Field(default=None, description="file that holds that token")
    tls_cert: FilePath | None = Field(
        default=None, description="PEM certificate chain, to serve HTTPS"
    )
    tls_key: FilePath | None = Field(default=None, description="its PEM private key")
    allow_shared_memory: bool = Field(
        default=False, description="let /v2 clients on this host pass tensors in shared memory"
    )
    allow_model_control: bool = Field(
        default=False, description="let /v2 clients load and unload the configured models"
    )

    log_format: Literal["auto", "json", "text"] = Field(
        default="auto", description="json, text, or auto: text on a terminal"
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="debug, info, warning or error; info logs each request"
    )

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.api_key is not None and self.api_key_file:
            raise ValueError("give --api-key or --api-key-file, not both")
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key needs --tls-cert")
        if self.key() is None and self.allow_model_control and not is_loopback(self.host):
            raise ValueError(
                "--allow-model-control needs --api-key-file, unless --host is a loopback address"
            )
        return self

    def key(self) -> bytes | None:
        if self.api_key_file:
            raw = self.api_key_file.read_bytes()
            utf16 = raw[:2] in (b"\xff\xfe", b"\xfe\xff")
            text = raw.decode("utf-16" if utf16 else "utf-8-sig", "replace").strip()
        elif self.api_key is not None:
            text = self.api_key.get_secret_value().strip()
        else:
            return None
        if not text or not (text.isascii() and text.isprintable()):
            raise ValueError("the API key must be one non-empty line of printable ASCII")
        return text.encode()

    @property
    def json_limit(self) -> int:
        return min(self.max_json_bytes, self.max_body_bytes)
