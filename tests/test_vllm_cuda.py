"""Real vLLM on a GPU, compiled and with graphs: our backend against its own. All the engines start side by side."""

import numpy as np
import pytest
from conftest import open_or_skip
from vllm_process import LAYER_TESTS, Engine, Process, backend_name, write_latent_model

VOCABULARY, WINDOW, SECONDS = 256, 100, 240
GRAPHS = {"cudagraph_capture_sizes": [4, 8, 32]}
ARGUMENTS = {
    "dtype": "bfloat16",
    "max_model_len": 2048,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,
    "compilation_config": GRAPHS,
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
# Each case's model, and its changes to the arguments.
CASES = {
    "plain": ("full", {}),
    "window": ("window", {}),
    "fp8": ("full", {"kv_cache_dtype": "fp8"}),
    "ngram": ("full", {"speculative_config": NGRAM}),
    "mixed-graphs": ("full", {"compilation_config": GRAPHS | {"cudagraph_mode": "FULL"}}),
}
LATENT_CASES = [case for case in CASES if case != "window"]


def make_rounds():
    """Each request may give only one token, so that all engines see the same text and accept drafts of it."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(0, VOCABULARY, length).tolist() for length in (5, 40, 300, 700, 1500, 17)]
    rounds = [prompts, [prompts[3] + prompts[0], prompts[0][:3]]]
    return [
        [
            {"prompt": prompt, "max_tokens": 12 + 5 * i, "allowed_token_ids": [7 + i], "logprobs": 20}
            for i, prompt in enumerate(round_prompts)
        ]
        for round_prompts in rounds
    ]


ROUNDS = make_rounds()


def write_model(folder, window):
    """Random weights that are large enough for attention to pick a few keys and to decide the logits."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    config = transformers.MistralConfig(
        **sizes, **heads, sliding_window=window, max_position_embeddings=2048, initializer_range=512**-0.5
    )
    model = transformers.MistralForCausalLM(config)
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 2.5
    model.bfloat16().save_pretrained(folder)


def peer_logprobs(folder, dtype="float32", fp8_latents=False):
    """transformers' values, a row for each generated token."""
    import torch
    import transformers

    model, rows = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), []

    def as_fp8(x):
        return x.to(torch.float8_e4m3fn).to(x.dtype)

    for attention in (layer.self_attn for layer in model.model.layers if fp8_latents):
        attention.kv_a_layernorm.register_forward_hook(lambda _, __, x: as_fp8(x))
        attention.kv_a_proj_with_mqa.register_forward_hook(
            lambda _, __, x: torch.cat([x[..., :512], as_fp8(x[..., 512:])], -1)
        )
    for request in (request for requests in ROUNDS for request in requests):
        text = request["prompt"] + request["allowed_token_ids"] * (request["max_tokens"] - 1)
        with torch.no_grad():
            rows.append(model(torch.tensor([text])).logits[0, -request["max_tokens"] :].float().log_softmax(-1).numpy())
    return np.concatenate(rows)


def reported_logprobs(result):
    """The same rows, with NaN for the tokens that vLLM left out."""
    steps = [step for replies in result["rounds"] for reply in replies for step in reply["logprobs"]]
    rows = np.full((len(steps), VOCABULARY), np.nan)
    for row, step in zip(rows, steps, strict=True):
        assert np.isfinite(list(step.values())).all()
        row[list(map(int, step))] = list(step.values())
    return rows


def rms(differences):
    return np.sqrt(np.nanmean(differences**2))


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    open_or_skip("cuda")
    name, root = backend_name(), tmp_path_factory.mktemp("vllm")
    processes = {"layers": Process(root / "layers", *LAYER_TESTS, on_cpu=False)}
    try:
        write_model(root / "full", None)
        write_model(root / "window", WINDOW)
        for case, (model, changes) in CASES.items():
            for side, backend in ("ours", name), ("theirs", "FLASH_ATTN"):
                arguments = ARGUMENTS | changes | {"model": str(root / model), "attention_backend": backend}
                processes[case, side] = Engine(root / f"{case}-{side}", ROUNDS, on_cpu=False, **arguments)
        yield processes, {model: peer_logprobs(root / model) for model in ("full", "window")}
    finally:
        for process in processes.values():
            process.child.kill()


@pytest.mark.parametrize("case", CASES)
def test_logprobs_are_those_of_vllms_own_backend(started, case):
    processes, exact = started
    result, exact = processes[case, "ours"].result(SECONDS), exact[CASES[case][0]]
    ours = reported_logprobs(result)
    print(f"{case}: our error is {rms(ours - exact):.4f}, with {len(result['kernels_at_start'])} kernels")
    theirs = reported_logprobs(processes[case, "theirs"].result(SECONDS))
    # Rounding is measured: it is how far vLLM's own backend lies from float32.
    rounding, worst = rms(theirs - exact), np.nanmax(abs(theirs - exact))
    print(f"{case}: vLLM's error is {rounding:.4f}, and the two differ by {rms(ours - theirs):.4f}")
    assert rounding < 0.25 * exact.std()
    assert rms(ours - exact) <= 1.5 * rounding
    assert rms(ours - theirs) <= 2 * rounding
    assert np.nanmax(abs(ours - theirs)) <= 3 * worst
    check_features(result, case)


@pytest.fixture(scope="module")
def latent_engines(tmp_path_factory):
    open_or_skip("cuda")
    name, root, engines = backend_name(), tmp_path_factory.mktemp("latent"), {}
    try:
        write_latent_model(root / "model", VOCABULARY, heads=16)
        for case in LATENT_CASES:
            arguments = ARGUMENTS | CASES[case][1] | {"model": str(root / "model"), "attention_backend": name}
            engines[case] = Engine(root / case, ROUNDS, on_cpu=False, **arguments)
        rounded = {fp8: peer_logprobs(root / "model", "bfloat16", fp8) for fp8 in (False, True)}
        yield engines, peer_logprobs(root / "model"), rounded
    finally:
        for engine in engines.values():
            engine.child.kill()


@pytest.mark.parametrize("case", LATENT_CASES)
def test_latent_attention_gives_transformers_logprobs(latent_engines, case):
    engines, exact, rounded = latent_engines
    result = engines[case].result(SECONDS)
    # Rounding is measured: it is how far transformers lies from float32 with the same storage types.
    ours, theirs = reported_logprobs(result) - exact, rounded[case == "fp8"] - exact
    print(f"latent {case}: our error is {rms(ours):.4f}, and transformers' {rms(theirs):.4f}")
    assert rms(theirs) < 0.25 * exact.std()
    assert rms(ours) <= 1.5 * rms(theirs)
    assert np.nanmax(abs(ours)) <= 3 * abs(theirs).max()
    check_features(result, case)


def check_features(result, case):
    assert result["captured_layers"] and result["replays"]
    assert result["kernels_at_start"] and result["kernels_at_end"] == result["kernels_at_start"]
    assert result["rounds"][1][0]["cached_tokens"] > 600
    if case == "ngram":
        assert any(len(lengths) > 1 and set(lengths) - {0} == {4} for lengths in result["batches"])


def test_vllms_layers(started):
    started[0]["layers"].wait(SECONDS)
