"""The `llm-kernels` command."""

import argparse
from collections.abc import Sequence

from .. import __version__
from . import bench, check, doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="llm-kernels", description="Inspect, check and time the ops."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in (("doctor", doctor), ("check", check), ("bench", bench)):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(argv)
    status: int = options.run(options)
    return status
