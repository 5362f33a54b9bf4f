"""The forms that the sampling ops' arguments take, what they refuse, and their plans."""

import numpy as np
import pytest

import baracuda as bc

INF, NAN = np.inf, np.nan
LOGITS = 2 * np.random.default_rng(0).standard_normal((6, 200), np.float32)
PROBS = bc.reference.filter_probs(LOGITS).astype(np.float32)
BAD_SETTINGS = [
    *(("temperature", value) for value in (-1.0, NAN, INF)),
    *(("top_p", value) for value in (0.0, 1.5, NAN)),
    *(("min_p", value) for value in (-0.1, 1.1)),
    ("top_k", -2),
    ("step", -1),
]


def assert_equal(got, wanted):
    np.testing.assert_array_equal(np.asarray(got), wanted)


@pytest.mark.parametrize(("name", "value"), BAD_SETTINGS)
def test_a_bad_setting_raises_on_the_host_and_gives_minus_one_on_the_device(device, name, value):
    column = np.ones(6, np.int32 if isinstance(value, int) else np.float32)
    wanted = bc.reference.sample(LOGITS, seed=0, **{name: column})
    column[2], wanted[2] = value, -1
    for host in value, column:
        with pytest.raises(bc.InvalidInput, match=f"sample: expected {name} to be"):
            bc.sample(LOGITS, device=device, **{name: host})
    assert_equal(bc.sample(LOGITS, seed=0, **{name: device.array(column)}), wanted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bc.sample(LOGITS[0]), r"\[rows, vocabulary\]"),
        (lambda: bc.sample(LOGITS[:, :0]), "vocabulary of 1 to"),
        (lambda: bc.sample(np.empty((0, 2**20 + 1))), "vocabulary of 1 to 1048576"),
        (lambda: bc.sample(LOGITS, top_k=2.5), "top_k to hold integers"),
        (lambda: bc.sample(LOGITS, top_p=[0.5, 0.5]), "each of 6 rows"),
        (lambda: bc.sample(LOGITS, seed=2**64), "seed to be"),
        (lambda: bc.sample(LOGITS, temperature="hot"), "temperature"),
        (lambda: bc.sample(LOGITS, out=np.empty(6, np.int64)), "out to be int32"),
        (lambda: bc.verify_chain(None, [[0, 1]], PROBS[None, :2]), r"n \+ 1"),
        (lambda: bc.verify_chain(PROBS[None, :2], [[0]], PROBS[None, :2]), "draft_probs of shape"),
        (lambda: bc.verify_chain(None, [[200]], PROBS[None, :2]), "draft_ids from -1 to 199"),
        (lambda: bc.verify_chain(None, [[0]], PROBS[None, :2], uniforms=[[-0.5]]), "uniforms from 0 to 1"),
        (lambda: bc.apply_penalties(LOGITS, np.ones((6, 200), int), repetition=0), "repetition to be"),
        (lambda: bc.apply_penalties(LOGITS, np.ones((5, 200), int)), "counts for 6 rows"),
        (lambda: bc.apply_penalties(LOGITS, np.ones((6, 199), int)), "counts of shape"),
        (lambda: bc.count_tokens(np.ones((2, 9), int), [0, 9]), "ids from -1 to 8"),
        (lambda: bc.count_tokens(np.ones((2, 9), int), [0], rows=[2]), "rows from -1 to 1"),
        (lambda: bc.SamplingPlan(4, 200, top_q=3), "settings among"),
        (lambda: bc.SamplingPlan(4, 200, dtype="int8"), "dtype to be"),
        (lambda: bc.SamplingPlan(4, 200).run(LOGITS), "up to 4 rows"),
        (lambda: bc.SamplingPlan(8, 200, top_k=[3, 4]).run(LOGITS), "2 rows that have a top_k"),
    ],
)
def test_refusals(call, message, monkeypatch):
    monkeypatch.setenv("BARACUDA_DEVICE", "cpu")
    with pytest.raises(bc.InvalidInput, match=message):
        call()


def test_settings_in_any_form_mean_the_same(device):
    logits = device.array(LOGITS)
    wanted = bc.reference.sample(LOGITS, temperature=0.5, top_k=9, seed=-3, step=8)
    for temperature, top_k, seed, step in (
        (np.float16(0.5), np.int64(9), 2**64 - 3, np.uint8(8)),
        ([0.5] * 6, [9] * 6, [-3], [8] * 6),
        map(device.array, (np.float32(0.5), np.int32(9), np.int32(-3), np.int64(8))),
        map(device.array, (np.full(6, 0.5, "f2"), np.full(6, 9), np.uint64([2**64 - 3]), np.full(6, 8, "i2"))),
        (0.5, device.array(np.int32([9, 1] * 6))[::2], -3, device.array(np.int64([0, 8] * 6))[1::2]),
    ):
        assert_equal(bc.sample(logits, temperature=temperature, top_k=top_k, seed=seed, step=step), wanted)


@pytest.mark.parametrize(
    "index", [np.s_[::2, :100], np.s_[:, 1:101], np.s_[::-1, 3:], np.s_[:, ::2], np.s_[:0]], ids=str
)
def test_views(device, index):
    view, host = device.array(LOGITS)[index], LOGITS[index]
    assert_equal(bc.sample(view, top_p=0.8, seed=1), bc.reference.sample(host, top_p=0.8, seed=1))
    np.testing.assert_allclose(bc.filter_probs(view, top_k=7), bc.reference.filter_probs(host, top_k=7), atol=1e-6)
    counts, wanted = (LOGITS > 0).astype(np.int32), LOGITS.copy()
    wanted[index] -= counts[index]
    whole = device.array(LOGITS)
    bc.apply_penalties(whole[index], device.array(counts)[index], presence=1)
    assert_equal(whole, wanted)


def test_torch_in_torch_out(device):
    torch = pytest.importorskip("torch")
    logits = torch.tensor(LOGITS).bfloat16()
    tokens = bc.sample(logits, top_k=torch.ones(6, dtype=torch.long), device=device)
    assert tokens.dtype == torch.int32
    assert tokens.tolist() == logits.argmax(-1).tolist()


def test_bad_chains_on_the_device(device):
    target = np.tile(np.float32([0, 1]), (6, 3, 1))
    target[4, 1, 0] = NAN
    draft_ids = np.int32([[1, 1], [1, 2], [-5, 1], [-1, 99], [1, 0], [1, 1]])
    uniforms = np.zeros((6, 2), np.float32)
    uniforms[5, 1] = -1
    ids, accepted = bc.verify_chain(None, device.array(draft_ids), target, uniforms=device.array(uniforms))
    assert ids.tolist() == [[1, 1, 1], [-1] * 3, [-1] * 3, [1, -1, -1], [1, -1, -1], [-1] * 3]
    assert accepted.tolist() == [2, 0, 0, 0, 1, 0]


def test_penalties_and_counts_skip_what_is_out_of_range_on_the_device(device):
    counts, rows = device.zeros((2, 4), "int32"), device.array(np.int32([1, 2, -7, 1]))
    bc.count_tokens(counts, device.array(np.int32([[3, 4], [0, 0], [1, 1], [-2, 3]])), rows=rows)
    assert_equal(counts, [[0, 0, 0, 0], [0, 0, 0, 2]])
    repetition = device.array(np.float32([2, 2, 2, NAN]))
    logits = bc.apply_penalties(np.ones((4, 4), np.float32), counts, repetition=repetition, rows=rows)
    assert_equal(logits, [[1, 1, 1, 0.5], *[[1] * 4] * 3])


def test_a_batch_beyond_the_binding_limit_is_split(with_binding_limit):
    floor = with_binding_limit(3000)
    options = {
        "temperature": np.linspace(0.5, 2, 6),
        "top_k": np.arange(6) * 9,
        "top_p": [0.9] * 6,
        "min_p": [0.01] * 6,
    }
    drawn = bc.sample(LOGITS, seed=4, step=np.arange(6), device=floor, **options)
    assert_equal(drawn, bc.reference.sample(LOGITS, seed=4, step=np.arange(6), **options))
    chain = None, LOGITS.argmax(-1)[::2, None], PROBS.reshape(3, 2, 200)
    assert_equal(bc.verify_chain(*chain, seed=1, device=floor)[0], bc.reference.verify_chain(*chain, seed=1)[0])
    counts = (LOGITS > 0).astype(np.int32)
    penalised = bc.apply_penalties(LOGITS.copy(), counts, presence=np.arange(6), device=floor)
    assert_equal(penalised, LOGITS - np.float32(counts * np.arange(6)[:, None]))


def test_a_captured_sampler_follows_its_step(gpu):
    logits, step = gpu.array(LOGITS), gpu.zeros((1, 1), "int32")

    def draw_and_advance():
        tokens = bc.sample(logits, top_k=50, top_p=0.9, seed=9, step=step[0])
        bc.count_tokens(step, [0])
        return tokens

    graph = gpu.capture(draw_and_advance)
    for expected_step in range(20):
        graph.replay()
        assert_equal(graph.result, bc.sample(LOGITS, top_k=50, top_p=0.9, seed=9, step=expected_step, device=gpu))


def test_a_captured_plan_follows_update(gpu):
    logits = gpu.array(LOGITS)
    plan = bc.SamplingPlan(8, 200, temperature=0, device=gpu)
    programs, workspace = len(gpu.programs), plan.workspace_bytes
    graph = gpu.capture(lambda: plan.run(logits, seed=1))
    graph.replay()
    assert_equal(graph.result, LOGITS.argmax(-1))
    assert (len(gpu.programs), plan.workspace_bytes) == (programs, workspace)
    plan.update(temperature=None, top_k=gpu.array(np.arange(6)), top_p=[0.9] * 7)
    graph.replay()
    assert_equal(graph.result, bc.reference.sample(LOGITS, top_k=np.arange(6), top_p=0.9, seed=1))


def test_sampling_plan(device):
    logits = device.array(LOGITS)
    with bc.SamplingPlan(6, 200, top_k=5, device=device) as plan:
        with pytest.raises(bc.InvalidInput, match="top_p"):
            plan.update(top_k=1, top_p=2)
        for step in 0, 1, 0:
            assert_equal(plan.run(logits, seed=2, step=step), bc.reference.sample(LOGITS, top_k=5, seed=2, step=step))
        assert (plan.filter_probs(logits).numpy() > 0).sum() == 30
        assert plan.can_implement(logits[:2])
        assert not plan.can_implement(logits[:, :100])
        assert plan.info.configuration["vocab_size"] == 200
    with pytest.raises(bc.InvalidInput, match="closed"):
        plan.run(logits, seed=2)


def test_verify_plan(device):
    chain = PROBS[:2].reshape(2, 1, 200), LOGITS.argmax(-1)[:2, None].astype(np.int32), PROBS[2:].reshape(2, 2, 200)
    arrays, plan = [device.array(x) for x in chain], bc.VerifyPlan(4, 200, device=device)
    for _ in range(2):
        for got, wanted in zip(plan.run(*arrays, seed=3), bc.reference.verify_chain(*chain, seed=3), strict=True):
            assert_equal(got, wanted)
    assert plan.can_implement(None, *arrays[1:])
    assert not plan.can_implement(chain[0].astype(np.float16), *arrays[1:])


def test_penalty_plan(device):
    logits, counts, ids = device.zeros((2, 3)), device.zeros((2, 3), "int32"), device.array(np.int32([2, 0]))
    plan = bc.PenaltyPlan(2, 3, device=device)
    for frequency in 1, [10, 20]:
        plan.update(frequency=frequency)
        assert plan.count_tokens(counts, ids) is counts
        assert plan.run(logits, counts) is logits
    assert_equal(logits, [[0, 0, -21], [-41, 0, 0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: bc.apply_token_mask(x, np.zeros((2, 1), np.int32)), r"shape \[rows, 2\]"),
        (lambda x: bc.apply_token_mask(x, np.zeros((3, 2), np.int32)), "bitmask for 2 rows"),
        (lambda x: bc.apply_token_mask(x, np.zeros((2, 2), bool)), "int32"),
        (lambda x: bc.apply_token_mask(x, [[0, 2**32]] * 2), "32 bits"),
        (lambda x: bc.apply_logit_bias(x, [[1, 1], [1, 2]], 1.0), "got 1 twice"),
        (lambda x: bc.apply_logit_bias(x, [[40], [1]], 1.0), "ids from -1 to 39"),
        (lambda x: bc.apply_logit_bias(x, [1, 2], 1.0), r"shape \[2, n\]"),
        (lambda x: bc.apply_logit_bias(x, [[1], [2]], np.nan), "finite or -inf"),
        (lambda x: bc.logprobs(x, [0, 40]), "ids from -1 to 39"),
        (lambda x: bc.logprobs(x, [0]), "ids of shape"),
        (lambda x: bc.logprobs(x, [0, 1], 41), "k from 0"),
    ],
)
def test_a_bad_mask_bias_or_id_changes_nothing(call, message):
    logits = np.ones((2, 40), np.float32)
    with pytest.raises(bc.InvalidInput, match=message):
        call(logits)
    assert (logits == 1).all()


def test_masks_biases_and_logprobs_take_lists_and_views(device):
    logits = np.random.default_rng(0).standard_normal((40, 2)).T
    for bitmask in ([[2**32 - 2, 5], [-2, 5]], [[-2, 5]] * 2, np.uint32([[2**32 - 2] * 2, [5, 5]]).T):
        masked = bc.apply_token_mask(logits.copy("F"), bitmask, device=device)
        assert np.array_equal(masked, bc.reference.apply_token_mask(logits, [[-2, 5]] * 2))
    ids = device.array(np.int64([[3, 2**40], [-7, 39]]))
    biased = bc.apply_logit_bias(masked.astype(np.float32), ids, 2, device=device)
    assert np.allclose(biased, bc.reference.apply_logit_bias(masked, [[3, -1], [-1, 39]], 2))
    for found, exact in zip(
        bc.logprobs(logits, ids[:, 1], 3, device=device), bc.reference.logprobs(logits, [-1, 39], 3), strict=True
    ):
        assert np.allclose(found, exact, atol=1e-5)
