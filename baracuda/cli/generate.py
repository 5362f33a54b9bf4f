"""Generate text from one prompt, or from a file of them."""

import argparse
import json
import sys
import time
from collections import deque
from collections.abc import Callable

from .. import backends
from ..arithmetic import round_up
from ..errors import InvalidInput
from ..models import Checkpoint, Engine, Tokenizer
from ..models.cache_size import PAGE_SIZE
from .json_schema import JsonGrammar, JsonMasks, read_schema
from .loading import add_draft_options, load_engine
from .model_options import add_model_options
from .prompts import FORMATS, Prompt, read_prompt, read_prompts, source_name
from .reply import NO_TOKEN, Reply, acceptance_note
from .sampling_options import add_sampling_options, chosen_sampling
from .terminal import positive, progress_bar, write_utf8

# By default the cache holds the whole batch, up to this many tokens.
_CACHE_TOKENS = 32768

Submit = Callable[[list[int]], Reply]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="its reply streams to stdout; - reads it from stdin")
    source.add_argument("--prompts", metavar="FILE", help="UTF-8, one prompt a line (- for stdin); writes JSON lines")
    parser.add_argument("--format", choices=FORMATS, help="(default: jsonl for a .jsonl file, else text)")
    add_model_options(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="continue the text as it is, with no chat template")
    form.add_argument("--system", metavar="TEXT", help="the system prompt of each chat that has none")
    end = parser.add_mutually_exclusive_group()
    end.add_argument(
        "--stop", metavar="TEXT", type=_stop, action="append", default=[], help="end before this; may be repeated"
    )
    end.add_argument("--json-schema", metavar="SCHEMA", help="reply in JSON that fits this schema, or this file's")
    parser.add_argument("--max-tokens", metavar="N", type=positive, default=256, help="in a reply (default: 256)")
    parser.add_argument("--cache-tokens", metavar="N", type=positive, help="the KV pool's size (default: to suit)")
    add_draft_options(parser)
    add_sampling_options(parser, "Greedy without these. A filter or a seed implies --temperature 1.")


def run(arguments: argparse.Namespace) -> int:
    sampling = chosen_sampling(arguments)
    schema = None if arguments.json_schema is None else read_schema(arguments.json_schema)
    if arguments.prompts is None:
        if arguments.format == "jsonl":
            raise InvalidInput("generate: expected --prompts FILE, or --prompts -, with --format jsonl")
        prompts: dict[int, Prompt] = {1: read_prompt(arguments.prompt)}
    else:
        prompts = read_prompts(arguments.prompts, arguments.format)
    device = backends.device(arguments.device)
    checkpoint = Checkpoint(arguments.model)
    tokenizer = Tokenizer(checkpoint)
    encoded = {line: _encode(tokenizer, prompt, line, arguments) for line, prompt in prompts.items()}
    stop_tokens = checkpoint.stop_tokens
    grammar = None if schema is None else JsonGrammar(schema, checkpoint)

    context = checkpoint.config.context_length
    lengths = [min(len(ids) + arguments.max_tokens, context) for ids in encoded.values() if len(ids) < context] or [1]
    cache_tokens = arguments.cache_tokens or _cache_tokens(lengths, arguments.batch_size)
    if arguments.prompts is None:
        _check_fits(checkpoint, encoded[1], lengths[0], cache_tokens)
    engine = load_engine(arguments, checkpoint, device, cache_tokens, min(arguments.batch_size, len(lengths)))

    def submit(ids: list[int]) -> Reply:
        allowed = None if grammar is None else grammar.masks()
        request = engine.add(
            ids, max_tokens=arguments.max_tokens, sampling=sampling, stop_tokens=stop_tokens, allowed=allowed
        )
        return Reply(engine, tokenizer, request, arguments.stop)

    write_utf8()
    if arguments.prompts is None:
        return _stream_reply(submit(encoded[1]), context)
    return _write_replies(engine, submit, prompts, encoded)


def _stop(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("expected some text, got none")
    return text


def _encode(tokenizer: Tokenizer, prompt: Prompt, line: int, arguments: argparse.Namespace) -> list[int]:
    try:
        if not arguments.raw:
            # A schema leaves no room for thoughts before the reply.
            switches = {} if arguments.json_schema is None else {"enable_thinking": False}
            return tokenizer.encode_chat(_with_system(prompt, arguments.system), **switches)
        if not isinstance(prompt, str):
            raise InvalidInput("expected text with --raw, got a list of messages")
        return tokenizer.encode(prompt)
    except InvalidInput as error:
        if arguments.prompts is None:
            raise
        raise InvalidInput(f"{source_name(arguments.prompts)}, line {line}: {error}") from error


def _with_system(prompt: Prompt, system: str | None) -> Prompt:
    match [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt:
        case [{"role": role}, *_] as messages if role != "system" and system is not None:
            return [{"role": "system", "content": system}, *messages]
    return prompt


def _cache_tokens(lengths: list[int], batch_size: int) -> int:
    """Enough for the longest batch, each with a part-filled page, within the cap; but always for the longest prompt."""
    batch = sum(length + PAGE_SIZE - 1 for length in sorted(lengths)[-batch_size:])
    return max(min(batch, _CACHE_TOKENS), *lengths)


def _check_fits(checkpoint: Checkpoint, ids: list[int], length: int, cache_tokens: int) -> None:
    """The engine would refuse the prompt too, but only after the download."""
    checkpoint.config.checked_tokens("prompt", ids, checkpoint.config.context_length - 1)
    if length - 1 > round_up(cache_tokens, PAGE_SIZE):
        raise InvalidInput(
            f"prompt: {len(ids)} tokens and a reply of up to {length - len(ids)} never fit a cache of {cache_tokens} "
            "tokens; raise --cache-tokens or lower --max-tokens"
        )


def _stream_reply(reply: Reply, context: int) -> int:
    start, request = time.perf_counter(), reply.request
    for piece in reply.stream():
        print(piece, end="", flush=True)
    wait = (reply.times[0] if reply.times else time.perf_counter()) - start
    print(f"\n{len(request.prompt)} prompt tokens in {wait:.2f} s; {reply.summary}", file=sys.stderr)
    if reply.finish_reason == "error":
        print(f"baracuda: {_why_no_token(reply)}", file=sys.stderr)
    elif reply.finish_reason == "length":
        is_full = len(request.prompt) + len(request.tokens) >= context
        limit = f"the end of the model's context, {context} tokens" if is_full else f"--max-tokens {request.max_tokens}"
        print(f"The reply was cut off at {limit}", file=sys.stderr)
    return int(_has_failed(reply))


def _write_replies(engine: Engine, submit: Submit, prompts: dict[int, Prompt], encoded: dict[int, list[int]]) -> int:
    """A reply is written as soon as it and all before it have ended, so an interrupted run keeps those."""
    unwritten: deque[tuple[int, Reply | str]] = deque()
    for line, ids in encoded.items():
        try:
            unwritten.append((line, submit(ids)))
        except InvalidInput as error:
            unwritten.append((line, str(error)))
    running = {reply.request: reply for _, reply in unwritten if isinstance(reply, Reply)}
    start, new_tokens, failures, cut_off = time.perf_counter(), 0, 0, 0
    with progress_bar() as bar:
        task = bar.add_task("prompts", total=len(prompts), completed=len(prompts) - len(running))
        while unwritten:
            line, reply = unwritten.popleft()
            while isinstance(reply, Reply) and reply.finish_reason is None:
                for request in engine.step():
                    running[request].end_if_stopped()
                    if request.finish_reason is not None:
                        del running[request]
                        bar.advance(task)
            if isinstance(reply, str) or reply.finish_reason == "error":
                reason = f"line {line}: {reply if isinstance(reply, str) else _why_no_token(reply)}"
                print(f"baracuda: {reason}", file=sys.stderr)
                result: dict[str, str | None] = {"error": reason, "finish_reason": "error"}
            else:
                result = {"text": reply.text(), "finish_reason": reply.finish_reason}
                new_tokens += len(reply.request.tokens)
            failures += isinstance(reply, str) or _has_failed(reply)
            cut_off += result["finish_reason"] == "length"
            print(json.dumps({"prompt": prompts[line], **result}, ensure_ascii=False), flush=True)
    speed = new_tokens / (time.perf_counter() - start)
    answered = f"{len(prompts) - failures} of {len(prompts)} prompts answered"
    drafts = acceptance_note(engine.acceptance_rate)
    print(f"{answered}; {new_tokens} new tokens at {speed:.1f} tokens/s{drafts}", file=sys.stderr)
    if cut_off:
        print(f"{cut_off} cut off, at --max-tokens or at the end of the model's context", file=sys.stderr)
    return int(failures > 0)


def _has_failed(reply: Reply) -> bool:
    """Half a text is still of use, but half of a JSON value is not."""
    return reply.finish_reason == "error" or (reply.finish_reason == "length" and reply.request.allowed is not None)


def _why_no_token(reply: Reply) -> str:
    masks = reply.request.allowed
    return f"--json-schema: {masks.error}" if isinstance(masks, JsonMasks) and masks.error else NO_TOKEN
