"""Processes for peers that need an environment of their own, or that take long to start."""

import multiprocessing
import os
import threading
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor


def helper_process(environment: Mapping[str, str]) -> ProcessPoolExecutor:
    """One fresh interpreter that keeps its state between the calls submitted to it."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin, (environment,))


def end_with_parent() -> None:
    """A process left behind by a killed run would keep its GPU memory."""
    parent = multiprocessing.parent_process()
    assert parent

    def wait() -> None:
        parent.join()
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def _begin(environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    end_with_parent()
