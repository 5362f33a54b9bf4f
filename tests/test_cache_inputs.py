"""A value of the wrong type, in any place of any call, is either usable or refused with a baracuda error."""

import contextlib
import inspect

import numpy as np
import pytest
from test_cache import filled, make_cache, rows
from tiny_models import write_checkpoint

import baracuda as bc
from baracuda import models

NEVER_VALID = [object(), [object()], {"a": []}, np.zeros((2, 2)), ([],), 1j]
ODD = [None, "x", b"x", 1.5, -1, True, 10**400, [], [1.5], ["x"], [[1], []], [None], np.arange(2)]


def calls(model):
    """For each method: what it belongs to, and arguments that it accepts."""
    cache = make_cache(num_pages=16)
    seq, k = filled(cache, 6), rows(2, 1)
    manager, scheduler = bc.BlockManager(cache), bc.ContinuousBatchScheduler(cache)
    scheduled = scheduler.add("r", [1, 2])
    scheduler.commit(scheduler.schedule(), [3])
    step = scheduler.schedule()
    pool = dict(num_layers=1, num_kv_heads=1, head_dim=8, num_pages=2, device="cpu")
    if model is None:
        owners = [cache, manager, scheduler]
        made = {bc.PagedKVCache: pool, bc.BlockManager: {"cache": cache}, bc.ContinuousBatchScheduler: {"cache": cache}}
        request = scheduled
    else:
        engine = models.Engine(model, cache_tokens=32, max_step_tokens=4)
        owners, request = [engine], engine.add([1], max_tokens=1)
        made = {
            models.Engine: {"model": model, "cache_tokens": 32},
            models.Sampling: {},
            models.logits: {"model": model, "tokens": [1]},
        }
    valid = dict(seq=seq, seqs=[seq], counts=[1], position=0, length=1, start=0, indices=[0], tokens=[1], layer=0)
    valid |= dict(slots=[0], k=k[0], v=k[0], q=k[0], num_tokens=1, priority=0, prompt=[1], step=step, max_tokens=1)
    valid |= dict(request_id="r", request_ids=["r"], request=request, q_lens=[1], rows=None)
    found = {function.__name__: (function, arguments) for function, arguments in made.items()}
    for owner in owners:
        for name, _ in inspect.getmembers(type(owner), inspect.isfunction):
            if not name.startswith("_"):
                method = getattr(owner, name)
                arguments = {key: valid[key] for key in inspect.signature(method).parameters if key in valid}
                new_id = {"request_id": "new"} if (owner, name) == (scheduler, "add") else {}
                found[f"{type(owner).__name__}.{name}"] = method, arguments | new_id
    return found


@pytest.mark.parametrize("with_engine", [False, True])
def test_wrong_types(with_engine, tmp_path):
    model = models.Model.load(write_checkpoint(tmp_path), device="cpu") if with_engine else None
    faults = []
    for name, (function, _) in calls(model).items():
        for parameter in inspect.signature(function).parameters.keys() - {"options"}:
            function, arguments = calls(model)[name]
            for index, value in enumerate([*NEVER_VALID, *ODD]):
                try:
                    with contextlib.suppress(bc.InvalidInput if index < len(NEVER_VALID) else bc.Error):
                        function(**arguments | {parameter: value})
                        if index < len(NEVER_VALID) and parameter not in ("request_id", "stream"):
                            faults.append(f"{name}({parameter}={value!r:.20}) is accepted")
                        function, arguments = calls(model)[name]
                except Exception as error:
                    faults.append(f"{name}({parameter}={value!r:.20}): {error!r:.80}")
    assert not faults, "\n".join(faults)


def test_a_request_of_another_engine_is_refused(tmp_path):
    model = models.Model.load(write_checkpoint(tmp_path), device="cpu")
    one, other = (models.Engine(model, cache_tokens=32) for _ in range(2))
    for call in other.cancel, other.stream:
        with pytest.raises(bc.InvalidInput, match="this engine"):
            call(one.add([1], max_tokens=1))
