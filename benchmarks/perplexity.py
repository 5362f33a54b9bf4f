"""A model's perplexity on one fixed text for each KV type: `python -m benchmarks.perplexity [--device D]`."""

import argparse
from pathlib import Path

import numpy as np

from baracuda import dtypes, models
from baracuda.cli.model_options import DEFAULT_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    checkpoint = models.Checkpoint(arguments.model)
    # Weights and activations are f32, so that the KV type is all that differs.
    model = models.Model.load(checkpoint, device=arguments.device, dtype="float32")
    ids = models.Tokenizer(checkpoint).encode(Path(__file__).with_suffix(".txt").read_text(encoding="utf-8"))
    print(f"{checkpoint.name} on {model.device.name}, {len(ids)} tokens")
    for kv_dtype in dtypes.FLOATS + dtypes.QUANTIZED:
        logits = models.logits(model, ids[:-1], kv_dtype=kv_dtype).astype(np.float64)
        surprise = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), ids[1:]]
        print(f"{kv_dtype.name:14} {np.exp(surprise.mean()):.3f}", flush=True)


if __name__ == "__main__":
    main()
