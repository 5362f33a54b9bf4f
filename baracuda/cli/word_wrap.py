"""Breaking a streamed reply between words, where a terminal would break inside them."""

import re
import shutil

from rich.cells import cell_len

_PART = re.compile(r"\n|[^\S\n]*\S+|[^\S\n]+")  # a line end, or a word with the spaces before it
# What is longer is shown as it comes: an address, or a script that has no spaces.
_LONGEST_WORD = 24


class WordWrap:
    """Fenced code keeps its lines, so that it can be copied."""

    def __init__(self) -> None:
        self._held = self._line = ""
        self._in_code = False

    def feed(self, text: str, *, is_last: bool = False) -> str:
        """What can be shown now. A word is held back until it is whole."""
        parts, self._held = _PART.findall(self._held + text), ""
        if parts and not is_last and parts[-1] != "\n" and cell_len(parts[-1]) <= _LONGEST_WORD:
            self._held = parts.pop()
        return "".join(map(self._place, parts))

    def _place(self, part: str) -> str:
        if part == "\n":
            self._in_code ^= self._line.lstrip().startswith("```")
        elif self._line and part[0].isspace() and not self._in_code and not self._fits(part):
            part = "\n" + part.lstrip()
        self._line = (self._line + part).rpartition("\n")[2]
        return part

    def _fits(self, part: str) -> bool:
        width = shutil.get_terminal_size().columns
        return (cell_len(self._line.expandtabs()) - 1) % width + 1 + cell_len(part) <= width
