"""The steps that drafts save SmolLM2: `python -m benchmarks.drafts [--device D]`. Exits with 1 if a reply changes."""

import argparse
from pathlib import Path
from typing import Any

from baracuda import models

_SMALL, _LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
_REPLY_TOKENS = 48


def _reply(model: models.Model, prompt: list[int], draft: Any) -> tuple[list[int], int, float | None]:
    """The greedy tokens, the steps that they took, and the share of drafts that were accepted."""
    engine, steps = models.Engine(model, cache_tokens=1024, draft=draft), 0
    request = engine.add(prompt, max_tokens=_REPLY_TOKENS)
    while engine.has_work:
        engine.step()
        steps += 1
    return request.tokens, steps, engine.acceptance_rate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    device, tokenizer = parser.parse_args().device, models.Tokenizer(_SMALL)
    small, large = (models.Model.load(name, device=device, dtype="float32") for name in (_SMALL, _LARGE))
    passage = tokenizer.encode(Path(__file__).with_name("perplexity.txt").read_text(encoding="utf-8"))[:100]
    changed = False
    for title, model, prompt, draft in (
        ("135M copies a passage, with n-gram drafts", small, [*passage, *passage[:12]], "ngram"),
        ("360M answers, with 135M's drafts", large, tokenizer.encode_chat("Why is the sky blue?"), small),
    ):
        (plain, plain_steps, _), (drafted, steps, rate) = (_reply(model, prompt, each) for each in (None, draft))
        changed |= drafted != plain
        text = "the same text" if drafted == plain else "ANOTHER TEXT"
        print(f"{title}: {steps} steps for {plain_steps}, {rate or 0:.0%} accepted, {text}", flush=True)
    return int(changed)


if __name__ == "__main__":
    raise SystemExit(main())
