"""Tiny random checkpoints, written without torch."""

import json

import numpy as np
from safetensors.numpy import save_file

from baracuda import models
from baracuda.models.model import tensor_shapes

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
}


def write_checkpoint(folder, **changes):
    """A Llama with a byte-level tokenizer and a chat template, whose weights are large enough to matter."""
    import tokenizers

    config, rng, tensors = CONFIG | changes, np.random.default_rng(0), {}
    for name, shape in tensor_shapes(models.ModelConfig.from_dict(config)).items():
        mean, spread = (0, 1.5 * shape[1] ** -0.5) if len(shape) == 2 else (1, 0.1)
        tensors[name] = rng.normal(mean, spread, shape).astype(np.float32)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    codec = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    codec.decoder = tokenizers.decoders.ByteLevel()
    codec.add_special_tokens(["<s>", "</s>"])
    codec.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{{ messages[0].content }}{% if add_generation_prompt %}>{% endif %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": template}))
    return folder


def write_chat_checkpoint(folder, **changes):
    """Its template shows every message, and has a switch for thinking."""
    template = (
        "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}"
        "[assistant]{% if enable_thinking %}[think]{% endif %}"
    )
    return write_files(write_checkpoint(folder, **changes), {"tokenizer_config.json": {"chat_template": template}})


def write_files(folder, files):
    """Text and bytes are written as they are, None removes a file, and anything else becomes JSON."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if content is None:
            path.unlink()
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def finish(engine):
    while engine.has_work:
        engine.step()


def assert_greedy(model, request):
    """Each token is the likeliest one, to 1e-4, for a run of that request alone."""
    logits = models.logits(model, request.prompt + request.tokens[:-1])[len(request.prompt) - 1 :]
    chosen = logits[np.arange(len(logits)), request.tokens]
    assert (logits.max(axis=1) - chosen).max() <= 1e-4
