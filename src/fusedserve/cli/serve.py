"""Serve the models over HTTP."""

import argparse
import os
from typing import NoReturn

from pydantic import ByteSize, ValidationError

from fusedserve.kernels.cache import use_cache
from fusedserve.service.settings import Settings

from .arguments import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each flag is also an environment variable: --max-body-bytes is FUSEDSERVE_MAX_BODY_BYTES. "
        "Sizes may have units, such as 512MiB."
    )
    for name, field in Settings.model_fields.items():
        about, default = (field.description or "").replace("%", "%%"), field.default
        if isinstance(default, bool):
            parser.add_argument(_flag(name), action="store_const", const=True, help=about)
            continue
        if default not in (None, ()):
            shown = default.human_readable() if isinstance(default, ByteSize) else default
            about += f" (default: {shown})"
        parser.add_argument(_flag(name), metavar=name.rpartition("_")[2].upper(), help=about)


def run(arguments: argparse.Namespace) -> NoReturn:
    given = {
        k: v for k, v in vars(arguments).items() if k in Settings.model_fields and v is not None
    }
    try:
        settings = Settings(**given)
    except ValidationError as error:
        problems = (
            "".join(
                f"{_flag(str(name))} (FUSEDSERVE_{str(name).upper()}): " for name in e["loc"][:1]
            )
            + e["msg"].removeprefix("Value error, ")
            for e in error.errors()
        )
        raise UsageError("; ".join(problems)) from None
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}") from None
    use_cache(settings.cache_dir)
    os.environ["FUSEDSERVE_SERVER_PID"] = str(os.getpid())  # children leave the log to it

    from fusedserve.service.server import serve

    serve(settings)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
