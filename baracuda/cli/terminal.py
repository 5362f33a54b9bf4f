"""What the commands share: options, and progress on stderr so that stdout holds results only."""

import argparse
import io
import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cuda, cuda:N, wgpu, wgpu:N or cpu (default: the best one found)")


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def write_utf8() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")


def progress_bar() -> Progress:
    """It shows on a terminal only, and leaves nothing behind."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # rich prints what goes to stdout above the bar, but on stderr: right only if both are the terminal.
    return Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()
    )


def results_console() -> Console:
    """Lines are not wrapped when they go to a file or a pipe."""
    return Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200)
