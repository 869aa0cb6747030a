"""The command line. Each command imports what it needs only when it runs."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from fusedserve import __version__

from .arguments import UsageError


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments[:1] == ["serve"]:  # before the imports, which take seconds
        # As a container's first process, one with no handler would ignore it.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the files have yet to be read

    from . import bench, check, infer, load, serve

    parser = argparse.ArgumentParser(
        prog="fusedserve", description="Serve fused-kernel PyTorch models, and check them."
    )
    parser.add_argument("--version", action="version", version=f"fusedserve {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (serve, infer, check, bench, load):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    parsed = parser.parse_args(arguments)
    try:
        return int(parsed.run(parsed))
    except UsageError as error:
        print(f"fusedserve {parsed.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
