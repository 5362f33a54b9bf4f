"""The requests that wait to start."""

import heapq
from collections.abc import Iterable

from .requests import Request


class WaitingQueue:
    """A heap by rank. Ending a request costs nothing here: its entry is dropped when it surfaces, or in a sweep."""

    def __init__(self, requests: Iterable[Request] = ()) -> None:
        self._fill(requests)

    def push(self, request: Request) -> None:
        heapq.heappush(self._heap, (request.rank, request))

    def first(self) -> Request | None:
        while self._heap and not _can_start(self._heap[0][1]):
            heapq.heappop(self._heap)
        return self._heap[0][1] if self._heap else None

    def sweep(self, num_requests: int) -> None:
        """Keeps the heap within twice the number of live requests."""
        if len(self._heap) > 2 * num_requests:
            self._fill(dict.fromkeys(request for _, request in self._heap))

    def _fill(self, requests: Iterable[Request]) -> None:
        self._heap = [(request.rank, request) for request in requests if _can_start(request)]
        heapq.heapify(self._heap)


def _can_start(request: Request) -> bool:
    """One that was pre-empted after it had sampled has to wait for `extend` to bring the token."""
    return request.state == "waiting" and request.num_computed < len(request.token_ids)
