"""The exceptions that baracuda raises."""


class Error(Exception):
    """The base of every baracuda error."""


class InvalidInput(Error, ValueError):
    """An argument breaks the op's contract. Nothing was changed."""


class Unsupported(Error):
    """The request is valid, but this device or installation cannot serve it."""


class OutOfPages(Error):
    """The KV pool has too few free pages. Nothing was changed."""
