"""A GGUF file's token ids and perplexity, beside llama.cpp's: `python -m benchmarks.gguf_agreement FILE.gguf`.

It needs `llama-tokenize` and `llama-perplexity` on PATH, or else `--expect`. Exits with 1 if the two disagree.
"""

import argparse
import json
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from baracuda import models

_TOLERANCE = 0.01


def perplexity(model: models.Model, ids: Sequence[int], context: int, first_token: Sequence[int]) -> float:
    """As llama.cpp has it: over the second half of each whole stretch of `context` tokens.

    `first_token` is the BOS token, if the tokenizer adds one. It replaces the first of each stretch.
    """
    surprises = []
    for start in range(0, len(ids) - context + 1, context):
        stretch = [*first_token, *ids[start + len(first_token) : start + context]]
        logits = models.logits(model, stretch[:-1])[context // 2 :].astype(np.float64)
        chosen = logits[np.arange(len(logits)), stretch[context // 2 + 1 :]]
        surprises.append(np.logaddexp.reduce(logits, axis=1) - chosen)
    return float(np.exp(np.mean(surprises)))


def _llama_cpp(program: str, *options: object) -> subprocess.CompletedProcess[str]:
    run = subprocess.run([program, *map(str, options)], capture_output=True, encoding="utf-8", errors="replace")
    if run.returncode:
        raise SystemExit(f"{program} failed:\n{run.stderr[-1000:]}")
    return run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("perplexity.txt"))
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--device")
    parser.add_argument("--expect", type=float, metavar="PERPLEXITY", help="llama.cpp's, from another machine")
    args = parser.parse_args(argv)
    if args.context < 4:
        parser.error(f"expected a context of at least 4 tokens, got {args.context}")
    if args.expect is None and not all(map(shutil.which, ("llama-tokenize", "llama-perplexity"))):
        parser.error("expected llama-tokenize and llama-perplexity on PATH, or --expect")
    tokenizer, text = models.Tokenizer(args.model), args.text.read_text(encoding="utf-8")
    ids, expected, same_ids = tokenizer.encode(text), args.expect, True
    if len(ids) < 2 * args.context:
        parser.error(f"expected a text of at least {2 * args.context} tokens, got {len(ids)}")
    if expected is None:
        common = "-m", args.model, "-f", args.text, "--no-escape"
        same_ids = json.loads(_llama_cpp("llama-tokenize", *common, "--ids").stdout) == list(ids)
        print(f"{len(ids)} token ids: {'equal' if same_ids else 'DIFFERENT'}")
        run = _llama_cpp("llama-perplexity", *common, "-c", args.context, "-b", args.context, "-ngl", 0)
        expected = float(re.findall(r"Final estimate: PPL = ([\d.]+)", run.stdout + run.stderr)[0])
    model = models.Model.load(args.model, device=args.device)
    ours = perplexity(model, ids, args.context, tokenizer.encode(""))
    print(f"perplexity on {model.device.name}: {ours:.4f}; llama.cpp: {expected:.4f}; {ours / expected - 1:+.2%}")
    return int(not (same_ids and abs(ours / expected - 1) <= _TOLERANCE))


if __name__ == "__main__":
    raise SystemExit(main())
