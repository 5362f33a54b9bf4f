"""What the penalties need to know of each request's tokens, kept on the device from step to step."""

from collections.abc import Mapping

import numpy as np

import baracuda as bc

from .generation import Generation


class TokenCounts:
    """A pool with a row for each request that has a penalty: `in_reply` counts tokens, and `in_prompt` marks them."""

    def __init__(self, device: bc.Device, max_rows: int, vocab_size: int) -> None:
        self.in_reply = device.empty((max_rows, vocab_size), "int32")
        self.in_prompt = device.empty((max_rows, vocab_size), "bool")
        self._rows: dict[Generation, int] = {}
        self._outcomes: dict[Generation, range] = {}

    def assign(self, outcomes: Mapping[Generation, range]) -> dict[Generation, int]:
        """The rows for a step, given the lengths that each reply may have after it.

        A request keeps its row if the last step gave it tokens; after any other history it is counted afresh.
        """
        rows = {r: self._rows[r] for r, after in outcomes.items() if after.start - 1 in self._outcomes.get(r, ())}
        if len(rows) < len(outcomes):
            self._outcomes = {}
            height, vocab_size = self.in_reply.shape
            free = set(range(height)).difference(rows.values())
            for request in outcomes:
                if request not in rows:
                    row = rows[request] = free.pop()
                    self.in_reply[row].set(np.bincount(np.array(request.tokens, int), minlength=vocab_size))
                    self.in_prompt[row].set(np.bincount(request.prompt, minlength=vocab_size) > 0)
        self._rows, self._outcomes = rows, dict(outcomes)
        return rows
