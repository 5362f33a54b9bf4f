"""Talk with a model, turn by turn."""

import argparse
import contextlib
import io
import re
import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console

from .. import backends
from ..errors import InvalidInput
from ..models import Checkpoint, Engine, Generation, Tokenizer
from .harmony import without_thoughts
from .loading import add_draft_options, load_engine
from .model_options import add_model_options
from .reply import NO_TOKEN, Reply
from .sampling_options import add_sampling_options, chosen_sampling, describe
from .terminal import positive, write_utf8
from .word_wrap import WordWrap

_CONTEXT_TOKENS = 8192
# A path or a comment in code also starts with a slash, and is a message.
_COMMAND = re.compile(r"/([A-Za-z]+|\?)(\s|$)")
_HELP = """\
/clear          forget the conversation, but not the system prompt
/undo           forget your last message and its reply
/system TEXT    set the system prompt; without TEXT, go back to the model's own
/think on|off   let the model think before it replies, or not
/exit           leave, as Ctrl-D does
//word          send /word as a message
Ctrl-C ends a reply. A line that ends in \\ goes on in the next."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser, batches=False)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt (default: the model's own)")
    parser.add_argument(
        "--think", action=argparse.BooleanOptionalAction, help="think before replying (default: the model's own way)"
    )
    parser.add_argument("--max-tokens", metavar="N", type=positive, help="in a reply (default: the context's rest)")
    parser.add_argument(
        "--cache-tokens",
        metavar="N",
        type=positive,
        default=_CONTEXT_TOKENS,
        help="the longest conversation, within the model's context (default: %(default)s)",
    )
    add_draft_options(parser)
    add_sampling_options(parser, "Each replaces that setting of the checkpoint's generation_config.json.")


def run(arguments: argparse.Namespace) -> int:
    if sys.stdin is None:
        raise InvalidInput("chat: expected messages on standard input, but it is closed")
    device = backends.device(arguments.device)
    checkpoint = Checkpoint(arguments.model)
    chat = _Chat(arguments, checkpoint)
    engine = load_engine(arguments, checkpoint, device, chat.context, max_running=1)
    write_utf8()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if at_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # Windows has none, and its console edits lines itself.
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines make one message.
    _say(f"Sampling: {describe(chat.sampling)}. /help lists the commands; Ctrl-D leaves.")
    while True:
        try:
            if at_terminal:
                _say("")
            line = _read_message()
            if line.strip() in ("/exit", "/quit"):
                break
            if _COMMAND.match(line):
                chat.obey(*line.split(maxsplit=1))
            elif line.strip():
                chat.answer(engine, line[1:] if line[0] == "/" and _COMMAND.match(line, 1) else line)
        except EOFError:
            break
        except InvalidInput as error:
            chat.failed = True
            _say(f"baracuda: {error}", "red")
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            _say("\n(Ctrl-D or /exit leaves)")
    if at_terminal:
        _say("")
    return int(chat.failed and not at_terminal)


class _Chat:
    """Each turn submits the whole conversation, and the prefix cache supplies the part that it has seen."""

    def __init__(self, arguments: argparse.Namespace, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._tokenizer = checkpoint, Tokenizer(checkpoint)
        self.sampling = chosen_sampling(arguments, checkpoint)
        self.context: int = min(arguments.cache_tokens, checkpoint.config.context_length)
        self.failed = False
        self._max_tokens: int = arguments.max_tokens or self.context
        self._turns: list[dict[str, str]] = []
        self._template_arguments: dict[str, Any] = {}
        self._system: str | None = None
        self._request: Generation | None = None
        self._set_system(arguments.system)
        if arguments.think is not None:
            self._set_thinking(arguments.think)

    def obey(self, command: str, text: str = "") -> None:
        match command, text.strip():
            case "/help" | "/?", _:
                _say(_HELP, "none")
            case "/clear", "":
                self._turns.clear()
                _say("(the conversation is forgotten)")
            case "/undo", "":
                _say("(the last turn is forgotten)" if self._turns else "(there is nothing to undo)")
                del self._turns[-2:]
            case "/system", system:
                self._set_system(system or None)
                _say("(the system prompt is set)" if system else "(the system prompt is the model's own)")
            case "/think", "on" | "off" as state:
                self._set_thinking(state == "on")
            case "/think", _:
                raise InvalidInput("expected /think on or /think off")
            case "/clear" | "/undo" | "/exit" | "/quit", _:
                raise InvalidInput(f"expected nothing after {command}, got {text!r:.80}")
            case _:
                raise InvalidInput(f"{command:.80} is not a command: /help lists them, and a second / sends it as text")

    def answer(self, engine: Engine, message: str) -> None:
        prompt = self._encode(self._system, self._turns, message)
        if len(prompt) >= self.context:
            raise InvalidInput(f"{self._full()}, and with this message the chat has {len(prompt)}. {self._way_out()}")
        if self._request is not None:  # A second Ctrl-C may have stopped it from being cancelled.
            engine.cancel(self._request)
        cached_before = engine.scheduler.counts().cached_tokens
        request = self._request = engine.add(
            prompt,
            max_tokens=min(self._max_tokens, self.context - len(prompt)),
            sampling=self.sampling,
            stop_tokens=self._checkpoint.stop_tokens,
        )
        reply = Reply(engine, self._tokenizer, request)
        try:
            text = _show(reply.stream())
        finally:
            engine.cancel(request)
        if request.finish_reason == "error":
            raise InvalidInput(NO_TOKEN)
        if text:
            answer = without_thoughts(self._tokenizer, text)
            self._turns += [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]
        used, cached = len(prompt) + len(request.tokens), engine.scheduler.counts().cached_tokens - cached_before
        if request.finish_reason == "cancelled":
            _say("(interrupted)" if text else "(interrupted; your message is forgotten)")
        elif request.finish_reason == "length" and used < self.context:
            _say(f"(the reply was cut off at --max-tokens {self._max_tokens})")
        elif request.finish_reason == "length":
            _say(f"(the reply was cut off: {self._full()}. {self._way_out()})")
        _say(f"({reply.summary}; context {used} of {self.context}, {cached} from the cache)")

    def _encode(self, system: str | None, turns: list[dict[str, str]], message: str) -> list[int]:
        first = [] if system is None else [{"role": "system", "content": system}]
        messages = [*first, *turns, {"role": "user", "content": message}]
        return self._tokenizer.encode_chat(messages, **self._template_arguments)

    def _set_system(self, system: str | None) -> None:
        """A trial finds a missing template, or one that takes no system prompt, before the weights are loaded."""
        if (length := len(self._encode(system, [], ""))) >= self.context:
            raise InvalidInput(f"the context holds {self.context} tokens, and the chat would start with {length}")
        self._system = system

    def _set_thinking(self, thinks: bool) -> None:
        on, off = (self._tokenizer.encode_chat("Hello", enable_thinking=value) for value in (True, False))
        if on == off:
            _say(f"({self._checkpoint.name} has no switch for thinking)")
        else:
            self._template_arguments["enable_thinking"] = thinks
            _say(f"(thinking is {'on' if thinks else 'off'})")

    def _full(self) -> str:
        return f"the context is full: it holds {self.context} tokens"

    def _way_out(self) -> str:
        most = self._checkpoint.config.context_length
        advice = "/clear starts again, and /undo forgets a turn" if self._turns else "Write a shorter message"
        return advice + (f"; --cache-tokens may be up to {most}" if self.context < most else "")


def _show(pieces: Iterable[str]) -> str:
    """Prints a reply as it comes, and returns its text. At a terminal, Ctrl-C ends it."""
    text, wrap = "", WordWrap() if sys.stdout.isatty() else None
    try:
        for piece in pieces:
            text += piece
            print(wrap.feed(piece) if wrap else piece, end="", flush=True)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        wrap = None  # The word that it holds would stand after the terminal's ^C.
    print(wrap.feed("", is_last=True) if wrap else "", flush=True)
    return text


def _read_message() -> str:
    lines = [_read_line(">>> ")]
    with contextlib.suppress(EOFError):
        while lines[-1].endswith("\\"):
            lines[-1:] = lines[-1][:-1], _read_line("... ")
    return "\n".join(lines)


def _read_line(prompt: str) -> str:
    """`input` writes its prompt to stdout, which in a file or a pipe is for replies only."""
    if sys.stdin.isatty() and sys.stdout.isatty():
        return input(prompt)
    if sys.stdin.isatty():
        print(prompt, end="", file=sys.stderr, flush=True)
    return input()


def _say(text: str, style: str = "dim") -> None:
    """At a terminal, the style sets it apart from the conversation."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    console.print(text, style=style, soft_wrap=not console.is_terminal)
