"""The `baracuda` command. Each module of `_COMMANDS` has `add_arguments` and `run`, and its docstring is its help."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import Error
from . import chat, check, devices, generate, source, warm

__all__ = ["main"]

_COMMANDS = {"generate": generate, "chat": chat, "check": check, "devices": devices, "warm": warm, "source": source}


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0; 1 if a part of the work failed; 2 if it was refused; 130 or 141 as for SIGINT or SIGPIPE."""
    parser = argparse.ArgumentParser(prog="baracuda", description="LLM inference kernels for CUDA and WebGPU.")
    parser.add_argument("--version", action="version", version=f"baracuda {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        status = int(_COMMANDS[arguments.command].run(arguments))
        sys.stdout.flush()  # A closed pipe is met here, and not at exit.
        return status
    except BrokenPipeError:
        # The reader, such as `head`, has what it wants. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        print(f"baracuda: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
