"""Reading prompts from a file or from standard input."""

import io
import json
import sys
from pathlib import Path
from typing import Any

from ..errors import InvalidInput

# Text, or the messages of a chat.
Prompt = str | list[Any]

STDIN = "-"
FORMATS = ("text", "jsonl")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_prompt(argument: str) -> str:
    """The argument itself; for `-`, all of standard input but the line end that closes it."""
    if argument != STDIN:
        return argument
    text = _read_text(STDIN).removesuffix("\n")
    if not text.strip():
        raise InvalidInput("standard input: expected a prompt, got none")
    return text


def read_prompts(path: str, file_format: str | None) -> dict[int, Prompt]:
    """The prompt of each line that is not blank, by line number."""
    # Not splitlines, which also cuts at form feeds and at Unicode's separators.
    lines = {number: line for number, line in enumerate(_read_text(path).split("\n"), 1) if line.strip()}
    if not lines:
        raise InvalidInput(f"{source_name(path)}: expected one prompt a line, got no prompt")
    if file_format is None and path == STDIN and all(line.lstrip().startswith('{"') for line in lines.values()):
        raise InvalidInput("standard input looks like JSON lines; give --format jsonl, or text")
    if file_format == "jsonl" or (file_format is None and path.lower().endswith(_JSON_SUFFIXES)):
        return {number: _json_prompt(line, f"{source_name(path)}, line {number}") for number, line in lines.items()}
    return dict(lines)


def source_name(path: str) -> str:
    return "standard input" if path == STDIN else path


def _read_text(path: str) -> str:
    try:
        if path != STDIN:
            return Path(path).read_text(encoding="utf-8-sig")
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", newline=None)
        return sys.stdin.read() if sys.stdin else ""
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InvalidInput(f"{source_name(path)}, line {line}: expected UTF-8 text; save it as UTF-8") from error


def _json_prompt(line: str, place: str) -> Prompt:
    expected = f'{place}: expected {{"prompt": "..."}} or {{"messages": [...]}} on one line'
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InvalidInput(f"{expected}, got {line!r:.80} ({reason})") from error
    match record:
        case {"prompt": _, "messages": _}:
            raise InvalidInput(f"{expected}, got both")
        case str(prompt) | {"prompt": str(prompt)}:
            return prompt
        case {"prompt": list(messages)} | {"messages": list(messages)}:
            return messages
    raise InvalidInput(f"{expected}, got {line!r:.80}")
