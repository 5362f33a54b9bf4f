"""The `baracuda` command. Each module of `_COMMANDS` has `add_arguments` and `run`, and its docstring is its help."""

import argparse
import os
import sys
from collections.abc import Sequence

from ..errors import Error
from . import check, devices, generate, source, warm

__all__ = ["main"]

_COMMANDS = {"generate": generate, "check": check, "devices": devices, "warm": warm, "source": source}


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0, 1 if a part of the work failed, or 2 if the request was refused."""
    parser = argparse.ArgumentParser(prog="baracuda", description="LLM inference kernels for CUDA and WebGPU.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except BrokenPipeError:
        # The reader, such as `head`, has what it wants. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        print(f"baracuda: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
