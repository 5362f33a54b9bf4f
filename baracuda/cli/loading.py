"""Loading the model that the options name, and its draft, into an engine."""

import argparse
import sys
from typing import Any

from ..backends import Device
from ..errors import InvalidInput
from ..models import Checkpoint, Engine, Model
from ..models.cache_size import cache_footprint
from ..models.engine import MAX_DRAFT_TOKENS
from ..models.model import weight_bytes
from ..models.placement import Placement
from ..models.progress import size_text
from .terminal import positive


def add_draft_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speculation", "Guess tokens ahead, and check them all in one step.")
    group.add_argument("--draft", metavar="ngram|MODEL", help="guess from the text so far, or with a smaller model")
    group.add_argument("--draft-tokens", metavar="N", type=_guesses, default=4, help="guesses a step (default: 4)")


def _guesses(text: str) -> int:
    """The engine would refuse it too, but only after the download."""
    if (count := positive(text)) > MAX_DRAFT_TOKENS:
        raise argparse.ArgumentTypeError(f"expected at most {MAX_DRAFT_TOKENS}, got {count}")
    return count


def load_engine(
    arguments: argparse.Namespace, checkpoint: Checkpoint, device: Device, cache_tokens: int, max_running: int
) -> Engine:
    def load(checkpoint: Checkpoint, quantize: Any = None, kv_dtype: Any = None) -> Model:
        """Says first how much memory it will take, while a user can still stop the download."""
        placement = Placement.of(checkpoint, device, arguments.dtype, quantize)
        print(f"Loading {checkpoint.name} on {device.name}: {device.description}", file=sys.stderr)
        drafts = 0 if arguments.draft is None else arguments.draft_tokens
        weights = size_text(weight_bytes(checkpoint, placement))
        cache = size_text(
            cache_footprint(checkpoint.config, placement, cache_tokens, kv_dtype, max_running, drafts).total_bytes
        )
        needs = f"{weights} for its weights and {cache} for a cache of {cache_tokens} tokens"
        print(f"It needs about {needs}", file=sys.stderr)
        return Model.load(checkpoint, device=device, dtype=arguments.dtype, quantize=quantize)

    draft = arguments.draft
    if draft not in (None, "ngram"):
        draft = load(draft_checkpoint(draft, checkpoint))
    return Engine(
        load(checkpoint, arguments.quantize, arguments.kv_dtype),
        cache_tokens=cache_tokens,
        kv_dtype=arguments.kv_dtype,
        max_running=max_running,
        draft=draft,
        draft_tokens=arguments.draft_tokens,
    )


def draft_checkpoint(name: str, target: Checkpoint) -> Checkpoint:
    """The engine would refuse another vocabulary too, but only after both downloads."""
    try:
        draft = Checkpoint(name)
    except InvalidInput as error:
        raise InvalidInput(f"--draft: expected ngram or a model; {error}") from error
    if (found := draft.config.vocab_size) != (wanted := target.config.vocab_size):
        raise InvalidInput(f"--draft: expected a model with a vocabulary of {wanted} tokens too, got {found}")
    return draft
