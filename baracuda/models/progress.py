"""What loading shows on a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.filesize import decimal as size_text
from rich.progress import Progress

__all__ = ["loading_bar", "size_text"]


@contextmanager
def loading_bar(weight_bytes: int, token_bytes: int) -> Iterator[Callable[[int], None]]:
    """Gives the function that counts loaded bytes. The bar leaves nothing behind."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False) as bar:
        needs = f"{size_text(weight_bytes)} of weights, {size_text(token_bytes)} of cache a token"
        yield partial(bar.advance, bar.add_task(needs, total=weight_bytes))
