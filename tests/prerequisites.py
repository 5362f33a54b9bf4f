"""What a test needs from the machine. Where it is missing the test skips, but in CI it fails."""

import importlib
import os

import pytest

# Every case and kernel on every variant and target, where a plain run takes a sample.
EXHAUSTIVE = bool(os.environ.get("BARACUDA_TEST_EXHAUSTIVE"))


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_module(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        missing(f"{name} cannot be imported: {error}")
