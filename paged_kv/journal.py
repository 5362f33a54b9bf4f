"""All or nothing: a call that raises anywhere, on Ctrl-C too, is undone from a log of what it changed."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])
_ABSENT = object()


class Journal:
    """One for each cache, shared by all that is built on it.

    A change is logged before it is made, so its undo must hold whether or not it then happened, and if run twice.
    State that follows from the rest, such as reference counts, is not logged but rebuilt.
    """

    def __init__(self) -> None:
        self.open = False  # an atomic call is running
        self.pending = False  # `recover` has work left
        self.undo: list[tuple[Any, ...]] = []
        self.rebuilds: dict[Callable[[], None], None] = {}
        # Work that cannot be undone. It runs once the call stands, and again until it has finished.
        self.after_commit: Callable[[], None] | None = None

    def on_undo(self, function: Callable[..., object], *arguments: Any) -> None:
        self.undo.append((function, *arguments))

    def rebuild_on_undo(self, rebuild: Callable[[], None]) -> None:
        self.rebuilds[rebuild] = None

    def save(self, owner: object, *names: str) -> None:
        for name in names:
            self.on_undo(setattr, owner, name, getattr(owner, name))

    def save_item(self, mapping: dict[Any, Any], key: Any) -> None:
        self.on_undo(_restore_item, mapping, key, mapping.get(key, _ABSENT))

    def defer(self, work: Callable[[], None]) -> None:
        self.save(self, "after_commit")
        self.after_commit = work if self.after_commit is None else partial(_in_turn, self.after_commit, work)

    def recover(self) -> None:
        """Settles the last call. Look-ups call this too, in case a second interrupt cut it short."""
        if not self.pending:
            return
        while self.undo:
            function, *arguments = self.undo[-1]
            function(*arguments)
            del self.undo[-1]
        for rebuild in self.rebuilds:
            rebuild()
        if self.after_commit is not None:
            self.after_commit()
        self.rebuilds, self.after_commit, self.pending = {}, None, False


def atomic(method: Method) -> Method:
    """For methods of an object with a `_journal`. Atomic calls within one stand or fall with it.

    A call must not write to a page that it has itself freed: the undo would give its owner the wrong data back.
    """

    # No context manager: its `__exit__` is a call, and can be interrupted before it does anything.
    @wraps(method)
    def all_or_nothing(self: Any, *arguments: Any, **options: Any) -> Any:
        journal: Journal = self._journal
        if journal.open:
            return method(self, *arguments, **options)
        journal.recover()
        try:
            journal.open = True
            result = method(self, *arguments, **options)
            journal.undo, journal.rebuilds = [], {}  # the call now stands
            if journal.after_commit is not None:
                journal.after_commit()
            journal.after_commit, journal.open = None, False
            return result
        except BaseException:
            journal.open, journal.pending = False, True
            journal.recover()
            raise

    return cast(Method, all_or_nothing)


def _in_turn(first: Callable[[], None], second: Callable[[], None]) -> None:
    first()
    second()


def _restore_item(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    if value is _ABSENT:
        mapping.pop(key, None)
    else:
        mapping[key] = value
