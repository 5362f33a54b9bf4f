"""Generate text from one prompt, or from a file of them."""

import argparse
import io
import json
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from .. import backends
from ..errors import InvalidInput
from ..models import Checkpoint, Engine, Generation, Model, Sampling, Tokenizer
from ..models.model import weight_bytes
from ..models.placement import Placement, cache_bytes
from ..models.progress import size_text
from .model_options import add_model_options
from .prompts import FORMATS, Prompt, read_prompt, read_prompts, source_name
from .terminal import positive, progress_bar

# By default the cache holds the whole batch, up to this many tokens.
_CACHE_TOKENS = 32768
_NO_TOKEN = "the model's logits are not finite; with float16, try --dtype bfloat16"

Submit = Callable[[list[int]], Generation]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="its reply streams to stdout; - reads it from stdin")
    source.add_argument("--prompts", metavar="FILE", help="UTF-8, one prompt a line (- for stdin); writes JSON lines")
    parser.add_argument("--format", choices=FORMATS, help="(default: jsonl for a .jsonl file, else text)")
    add_model_options(parser)
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, with no chat template")
    parser.add_argument("--max-tokens", metavar="N", type=positive, default=256, help="in a reply (default: 256)")
    parser.add_argument("--cache-tokens", metavar="N", type=positive, help="the KV pool's size (default: to suit)")
    group = parser.add_argument_group("sampling", "Greedy without these. A filter or a seed implies --temperature 1.")
    group.add_argument("--temperature", metavar="T", type=float)
    group.add_argument("--top-k", metavar="K", type=int)
    group.add_argument("--top-p", metavar="P", type=float)
    group.add_argument("--min-p", metavar="P", type=float)
    group.add_argument("--repetition-penalty", metavar="R", type=float, default=1.0)
    group.add_argument("--seed", metavar="N", type=int, help="the same prompt and seed give the same reply")


def run(arguments: argparse.Namespace) -> int:
    sampling = _sampling(arguments)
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

    placement = Placement.of(checkpoint, device, arguments.dtype, arguments.quantize)
    context = checkpoint.config.context_length
    lengths = [min(len(ids) + arguments.max_tokens, context) for ids in encoded.values() if len(ids) < context] or [1]
    cache_tokens = arguments.cache_tokens or _cache_tokens(lengths, arguments.batch_size)

    print(f"Loading {checkpoint.name} on {device.name}: {device.description}", file=sys.stderr)
    kv_dtype = placement.dtype if arguments.kv_dtype is None else arguments.kv_dtype
    weights = size_text(weight_bytes(checkpoint, placement))
    cache = size_text(cache_bytes(checkpoint.config, cache_tokens, kv_dtype, min(arguments.batch_size, len(lengths))))
    print(f"It needs about {weights} for its weights and {cache} for a cache of {cache_tokens} tokens", file=sys.stderr)
    model = Model.load(checkpoint, device=device, dtype=arguments.dtype, quantize=arguments.quantize)
    engine = Engine(
        model,
        cache_tokens=cache_tokens,
        kv_dtype=arguments.kv_dtype,
        max_running=min(arguments.batch_size, len(lengths)),
    )
    submit = partial(engine.add, max_tokens=arguments.max_tokens, sampling=sampling, stop_tokens=stop_tokens)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if arguments.prompts is None:
        return _stream_reply(engine, tokenizer, submit(encoded[1]))
    return _write_replies(engine, tokenizer, submit, prompts, encoded)


def _sampling(arguments: argparse.Namespace) -> Sampling:
    values = {name: getattr(arguments, name) for name in ("temperature", "top_k", "top_p", "min_p", "seed")}
    given = {name: value for name, value in values.items() if value is not None}
    return Sampling(**{"temperature": 1.0 if given else 0.0, **given}, repetition_penalty=arguments.repetition_penalty)


def _encode(tokenizer: Tokenizer, prompt: Prompt, line: int, arguments: argparse.Namespace) -> list[int]:
    try:
        if not arguments.raw:
            return tokenizer.encode_chat(prompt)
        if not isinstance(prompt, str):
            raise InvalidInput("expected text with --raw, got a list of messages")
        return tokenizer.encode(prompt)
    except InvalidInput as error:
        if arguments.prompts is None:
            raise
        raise InvalidInput(f"{source_name(arguments.prompts)}, line {line}: {error}") from error


def _cache_tokens(lengths: list[int], batch_size: int) -> int:
    """Enough for the longest batch, each with a part-filled page, within the cap; but always for the longest prompt."""
    batch = sum(length + 15 for length in sorted(lengths)[-batch_size:])
    return max(min(batch, _CACHE_TOKENS), *lengths)


def _stream_reply(engine: Engine, tokenizer: Tokenizer, request: Generation) -> int:
    start = time.perf_counter()
    times: list[float] = []

    def timed_tokens() -> Iterator[int]:
        for token in engine.stream(request):
            times.append(time.perf_counter())
            yield token

    for piece in tokenizer.stream(timed_tokens(), request.prompt):
        print(piece, end="", flush=True)
    summary = f"{len(request.prompt)} prompt tokens in {(times[0] if times else time.perf_counter()) - start:.2f} s"
    summary += f"; {len(times)} new tokens"
    if len(times) > 1:
        summary += f" at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
    print(f"\n{summary}", file=sys.stderr)
    if request.finish_reason == "error":
        print(f"baracuda: {_NO_TOKEN}", file=sys.stderr)
    return int(request.finish_reason == "error")


def _write_replies(
    engine: Engine, tokenizer: Tokenizer, submit: Submit, prompts: dict[int, Prompt], encoded: dict[int, list[int]]
) -> int:
    """A reply is written as soon as it and all before it have ended, so an interrupted run keeps those."""
    unwritten: deque[tuple[int, Generation | str]] = deque()
    for line, ids in encoded.items():
        try:
            unwritten.append((line, submit(ids)))
        except InvalidInput as error:
            unwritten.append((line, str(error)))
    start, new_tokens, failures = time.perf_counter(), 0, 0
    with progress_bar() as bar:
        task = bar.add_task("prompts", total=len(prompts), completed=sum(isinstance(r, str) for _, r in unwritten))
        while unwritten:
            line, request = unwritten.popleft()
            while isinstance(request, Generation) and request.finish_reason is None:
                bar.advance(task, sum(advanced.finish_reason is not None for advanced in engine.step()))
            if isinstance(request, str) or request.finish_reason == "error":
                result = {"error": f"line {line}: {request if isinstance(request, str) else _NO_TOKEN}"}
                print(f"baracuda: {result['error']}", file=sys.stderr)
                failures += 1
            else:
                result = {"text": "".join(tokenizer.stream(request.tokens, request.prompt))}
                new_tokens += len(request.tokens)
            print(json.dumps({"prompt": prompts[line], **result}, ensure_ascii=False), flush=True)
    speed = new_tokens / (time.perf_counter() - start)
    answered = f"{len(prompts) - failures} of {len(prompts)} prompts answered"
    print(f"{answered}; {new_tokens} new tokens at {speed:.1f} tokens/s", file=sys.stderr)
    return int(failures > 0)
