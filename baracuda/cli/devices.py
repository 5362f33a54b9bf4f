"""List the devices that were found, and say why a backend is missing."""

import argparse

from rich.table import Table

from .. import backends
from ..backends import Limits
from .terminal import results_console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    table = Table("device", "hardware", "features", box=None, pad_edge=False)
    for device in backends.devices():
        table.add_row(device.name, device.description, ", ".join(_features(device.limits)))
    results_console().print(table)
    for backend, reason in backends.missing_backends().items():
        print(f"{backend} is missing: {reason}")
    print(f"default: {backends.device().name}")
    return 0


def _features(limits: Limits) -> list[str]:
    if limits.backend == "cpu":
        return []
    shared = f"{limits.shared_bytes >> 10} KiB shared"
    if limits.backend == "cuda":
        return [f"{limits.multiprocessors} multiprocessors", shared]
    flags = [name for name in ("software", "f16", "subgroups") if getattr(limits, name)]
    return [*flags, shared, f"{limits.binding_bytes / 2**20:.0f} MiB bindings"]
