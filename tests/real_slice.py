"""Real weights that are small enough to take to an offline GPU: `python tests/real_slice.py FOLDER`.

The folder gets the default model's first layers and first tokens, with transformers' logits for them.
The tests read it from BARACUDA_TEST_SLICE.
"""

import sys
from pathlib import Path

import numpy as np

from baracuda.cli.model_options import DEFAULT_MODEL

LAYERS, VOCABULARY, TOKENS = 2, 320, 48


def cut(folder):
    import torch
    import transformers

    peer = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, num_hidden_layers=LAYERS)
    peer.resize_token_embeddings(VOCABULARY)
    peer.save_pretrained(folder)
    ids = np.random.default_rng(0).integers(0, VOCABULARY, TOKENS)
    # Loaded afresh, because a cast would keep RoPE's frequencies as they were rounded.
    exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        np.savez(folder / "expected.npz", ids=ids, logits=exact(torch.tensor(ids)[None]).logits[0].numpy())
    return folder


if __name__ == "__main__":
    cut(Path(sys.argv[1]))
