"""`python engine.py JOB RESULT` starts vLLM with the job's arguments, runs its rounds of requests, and reports."""

import json
import os
import sys
from pathlib import Path

import torch
from vllm import LLM, SamplingParams


def compiled_kernels():
    return sorted(path.name for path in Path(os.environ["BARACUDA_CACHE"]).rglob("*") if path.is_file())


def observe(owner, name, note):
    """Calls `note` with the arguments of each call of a method."""
    method = getattr(owner, name)

    def observed(*arguments, **named):
        note(*arguments, **named)
        return method(*arguments, **named)

    setattr(owner, name, observed)


def generate(llm, requests):
    prompts = [{"prompt_token_ids": request.pop("prompt")} for request in requests]
    options = [SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **request) for request in requests]
    return [
        {
            "tokens": list(reply.outputs[0].token_ids),
            "logprobs": [{id: one.logprob for id, one in step.items()} for step in reply.outputs[0].logprobs or []],
            "cached_tokens": reply.num_cached_tokens,
        }
        for reply in llm.generate(prompts, options, use_tqdm=False)
    ]


def run(arguments, rounds):
    # The query lengths of each batch that baracuda planned, and how many graphs hold its attention.
    batches, captures, replays = [], [], []
    if arguments["attention_backend"] in ("BARACUDA", "CUSTOM"):
        from baracuda.integrations.vllm.latent import LatentImpl
        from baracuda.integrations.vllm.layer import BaracudaImpl
        from baracuda.integrations.vllm.metadata import BaracudaMetadataBuilder

        def note_batch(self, common_prefix_len, common_attn_metadata, **_):
            batches.append(common_attn_metadata.query_start_loc_cpu.diff().tolist())

        def note_capture(self, layer, query, key, value, kv_cache, metadata, **_):
            captures.append(metadata is not None and query.is_cuda and torch.cuda.is_current_stream_capturing())

        def note_latent_capture(self, query, kv_cache, metadata, layer):
            captures.append(kv_cache.is_cuda and torch.cuda.is_current_stream_capturing())

        observe(BaracudaMetadataBuilder, "build", note_batch)
        observe(BaracudaImpl, "forward", note_capture)
        observe(LatentImpl, "forward_mqa", note_latent_capture)
    observe(torch.cuda.CUDAGraph, "replay", replays.append)

    llm = LLM(skip_tokenizer_init=True, **arguments)
    at_start = compiled_kernels()
    batches.clear(), replays.clear()
    return {
        "rounds": [generate(llm, requests) for requests in rounds],
        "batches": batches,
        "captured_layers": sum(captures),
        "replays": len(replays),
        "kernels_at_start": at_start,
        "kernels_at_end": compiled_kernels(),
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(run(**json.loads(Path(sys.argv[1]).read_text()))))
    # The interpreter's own exit takes vLLM several seconds.
    os._exit(0)
