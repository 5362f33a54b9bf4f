"""Making a repeated call cheap: the first is validated and planned, and the rest only patch addresses and submit."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, TypeVar, cast

from ..backends import Device
from ..errors import Unsupported
from .call import Call, observer
from .replay import Replay, Submit
from .signature import Opaque, Signature, Varying

# For each function and each plan. The oldest is forgotten first.
MAX_SIGNATURES = 1024
# The calls with one signature that differ in how their arrays overlap, or in their host values.
MAX_VARIANTS = 4
_RETRY_INTERVAL = 8
F = TypeVar("F", bound=Callable[..., Any])


class Memo:
    """The remembered calls of one function or plan. Any thread may use it."""

    def __init__(self) -> None:
        self._replays: OrderedDict[Hashable, tuple[Replay, ...]] = OrderedDict()
        self._passed_over = 0

    def __len__(self) -> int:
        return sum(map(len, self._replays.values()))

    def clear(self) -> None:
        self._replays.clear()

    def replay(
        self, context: Hashable, values: Iterable[Any], stream: Any, submit: Submit | None = None, keep: object = None
    ) -> Any:
        """The results, if a call with this context and such values is remembered; otherwise NotImplemented."""
        if observer.on_finish is not None:
            observer.on_finish(None)
        try:
            arguments = Signature(values, context)
        except Opaque:
            return NotImplemented
        for replay in self._replays.get(arguments.key, ()):
            results = replay.run(arguments, stream, submit, keep)
            if results is not NotImplemented:
                return results
        return NotImplemented

    def record(self, context: Hashable, values: Iterable[Any], run: Callable[[], Any], plan: object = None) -> Any:
        """`run()`, which is remembered if all that it does is one `Call` on these values."""
        try:
            arguments = Signature(values, context)
        except Opaque:
            return run()
        variants = self._replays.get(arguments.key, ())
        if len(variants) == MAX_VARIANTS and not any(replay.was_used for replay in variants):
            # Such calls do not repeat, and remembering one costs half as much as making it.
            self._passed_over += 1
            if self._passed_over % _RETRY_INTERVAL:
                return run()
        finished: list[tuple[Call, Replay] | None] = []

        def on_finish(call: Call | None) -> None:
            reads, Device.watch.reads = Device.watch.reads, None
            finished.append(None)
            if call is not None and reads is not None:
                with suppress(Opaque):
                    finished[-1] = call, Replay(call, arguments, reads, plan)

        outer = observer.on_finish
        try:
            observer.on_finish, Device.watch.reads = on_finish, []
            returned = run()
        finally:
            observer.on_finish, Device.watch.reads = outer, None
        if len(finished) == 1 and finished[0] is not None:
            call, replay = finished[0]
            with suppress(Opaque):
                replay.set_returned(returned, call, arguments)
                self._replays[arguments.key] = (replay, *self._replays.get(arguments.key, ())[: MAX_VARIANTS - 1])
            if len(self._replays) > MAX_SIGNATURES:
                with suppress(KeyError):  # another thread has emptied it
                    self._replays.popitem(last=False)
        return returned


def remembered(function: F, mark_varying: Callable[[dict[str, Any]], None] | None = None) -> F:
    """For a public op: a function of its arguments alone, which makes one `Call` and returns its results.

    `mark_varying` wraps those keyword arguments in `Varying` that may change from call to call.
    """
    memo = Memo()

    @functools.wraps(function)
    def op(*args: Any, **kwargs: Any) -> Any:
        stream = kwargs.pop("stream", None)
        if mark_varying is not None:
            mark_varying(kwargs)
        context, values = tuple(kwargs), (*args, *kwargs.values())
        try:
            results = memo.replay(context, values, stream)
            if results is NotImplemented:
                given = dict(zip(kwargs, unwrapped(kwargs.values()), strict=True))
                results = memo.record(context, values, lambda: function(*args, **given, stream=stream))
        except MemoryError as error:
            raise Unsupported(f"{function.__name__}: the host has no room for this call: {error}") from error
        return results

    op.memo = memo  # type: ignore[attr-defined]
    return cast(F, op)


def remembered_with(mark_varying: Callable[[dict[str, Any]], None]) -> Callable[[F], F]:
    return lambda function: remembered(function, mark_varying)


def unwrapped(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(x.value if type(x) is Varying else x for x in values)
