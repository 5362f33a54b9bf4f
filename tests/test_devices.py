"""Opening devices, their arrays' errors, and their memory, from several threads and after a fork."""

import copy
import itertools
import pickle
import subprocess
import sys
import textwrap
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import baracuda as bc

linux = pytest.mark.skipif(sys.platform != "linux", reason="it forks, or reads /proc")


def run_alone(device, script):
    """In a process of its own, where `NAME` is the device's and nothing is open yet."""
    start = f"import numpy as np, os, sys, threading, baracuda as bc\nNAME = {device.name!r}\n"
    command = [sys.executable, "-W", "ignore", "-c", start + textwrap.dedent(script)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=120, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_threads_that_open_a_device_at_once_get_the_same(gpu):
    script = """
    start, found = threading.Barrier(4), []
    threads = [threading.Thread(target=lambda: (start.wait(), found.append(bc.device(NAME)))) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    print(len(found), len(set(found)))
    """
    assert run_alone(gpu, script) == ["4", "1"]


@linux
def test_a_forked_child_may_open_a_device_but_not_inherit_one(gpu):
    script = """
    import signal

    def in_child(*actions):
        sys.stdout.flush()
        if os.fork():
            return print(os.wait()[1])
        signal.alarm(60)
        for action in actions:
            try:
                print(action())
            except bc.Unsupported as error:
                print("refused" if "forked" in str(error) else error)
        sys.stdout.flush()
        os._exit(0)

    in_child(lambda: bc.device(NAME).zeros(1).numpy()[0])
    device = bc.device(NAME)
    x = device.array([1.0, 2.0])
    y, graph = bc.dense.cast(x, "f16"), device.capture(lambda: bc.dense.cast(x, "f16"))
    uses = x.numpy, graph.replay, device.synchronize, lambda: bc.dense.cast(x, "f16"), lambda: bc.device(NAME)
    in_child(*uses, lambda: bc.argsort([2.0, 1.0], device="cpu")[0], lambda: device in bc.devices())
    print(y.numpy()[1])
    """
    assert run_alone(gpu, script) == ["0.0", "0", *["refused"] * 5, "1", "False", "0", "2.0"]


MEMORY = """
    def used(field):
        return int(open("/proc/self/statm").read().split()[field]) * os.sysconf("SC_PAGESIZE")

    device = bc.device(NAME)
"""


@linux
def test_repeated_writes_take_no_more_memory(wgpu):
    script = """
    for size, count in (4 << 20, 60), (128 << 10, 2000):
        x, values = device.zeros(size, "u8"), np.ones(size, "u1")
        before = used(1)
        for _ in range(count):
            x.set(values)
        print((used(1) - before) >> 20)
    """
    assert max(map(int, run_alone(wgpu, MEMORY + script))) < 64


@linux
def test_running_out_of_memory_empties_the_pool_and_spares_the_device(wgpu):
    if not wgpu.limits.software:
        pytest.skip("only a software adapter's memory can be limited")
    script = """
    import resource

    values, kept = np.ones(60 << 20, "u1"), device.array([7])
    x = device.array(values)
    pooled = [device.empty(48 << 20, "u8") for _ in range(10)]
    del pooled
    device.synchronize()
    resource.setrlimit(resource.RLIMIT_AS, (used(0) + (160 << 20), -1))
    held = []
    try:
        for _ in range(20):
            held.append(device.empty(100 << 20, "u8"))
    except bc.Unsupported:
        print(len(held) > 0)
    crowded_write = lambda: (held.append(np.empty(50 << 20, "u1")), x.set(values))
    for fill in lambda: held.append(device.array(values)), crowded_write:
        try:
            for _ in range(20):
                fill()
        except bc.Unsupported as error:
            print("no room" in str(error))
    print(kept.numpy()[0])
    held.clear()
    print(device.array(values).numpy().all())
    """
    assert run_alone(wgpu, MEMORY + script) == ["True", "True", "True", "7", "True"]


def test_an_adapter_that_cannot_compute_is_left_out(wgpu, monkeypatch):
    module = sys.modules[type(wgpu).__module__]
    good = module._adapters()[0]
    zeros = {name: 0 if "compute" in name or "storage" in name else limit for name, limit in good.limits.items()}
    old = SimpleNamespace(info={**good.info, "adapter_type": "DiscreteGPU"}, limits=zeros)
    monkeypatch.setattr(module.wgpu.gpu, "enumerate_adapters_sync", lambda: [old, good])
    assert module._adapters.__wrapped__() == [good]


@pytest.mark.parametrize("shape", [1.5, (2, 2.0), "3", None, [[2]], -1, (1,) * 65])
def test_a_malformed_shape(device, shape):
    for make in device.empty, device.zeros:
        with pytest.raises(bc.InvalidInput, match="empty: expected"):
            make(shape)


@pytest.mark.parametrize("shape", [2**46, 2**70, (2**40, 2**40), (0, 2**70)])
def test_an_array_beyond_any_memory(device, shape):
    with pytest.raises(bc.Unsupported, match=r"no room|at most"):
        device.zeros(shape)


def test_more_than_the_host_s_memory_is_refused_even_if_the_system_would_grant_it(monkeypatch):
    monkeypatch.setattr("baracuda.backends.foreign._HOST_BYTES", 1 << 20)
    cpu, wide = bc.device("cpu"), np.broadcast_to(1.0, (512, 1024))
    for make in lambda: cpu.empty(wide.shape), lambda: cpu.array(wide, "f32"), lambda: bc.sample(wide, device=cpu):
        with pytest.raises(bc.Unsupported, match="its memory is 1048576 bytes"):
            make()


def test_a_cpu_cache_or_result_beyond_any_memory():
    with pytest.raises(bc.Unsupported, match="bytes"):
        bc.PagedKVCache(num_layers=512, num_kv_heads=64, head_dim=256, num_pages=1 << 16, page_size=256, device="cpu")
    huge = np.broadcast_to(np.float64(1), (1 << 23, 1 << 20))
    for make in lambda: bc.sample(huge, device="cpu"), lambda: bc.device("cpu").array(huge, "f32"):
        with pytest.raises(bc.Unsupported, match="no room"):
            make()


@pytest.mark.parametrize(
    "dtype, value",
    [
        *(("i32", x) for x in (2**40, [0, -(2**31) - 1], np.uint32(2**31), 1e10, np.nan, np.float16(np.inf), 2**70)),
        *(("u8", x) for x in (-1, [256, 0], [0.0, np.nan])),
        ("i64", 2**63),
        ("i64", 2.0**63),
        ("u64", [2**63, -1]),
        *(("f32", x) for x in (None, "1", 1j, [[1], [2, 3]], {})),
    ],
)
def test_values_that_an_array_cannot_hold(device, dtype, value):
    array = device.zeros(2, dtype)
    for store in array.set, lambda value: device.array(value, dtype):
        with pytest.raises(bc.InvalidInput, match=r"(set|array): expected"):
            store(value)
    assert not array.numpy().any()


def test_values_at_the_ends_of_a_type(device):
    for dtype, values in ("i32", [-(2**31), 2**31 - 1]), ("u64", [1, 2**64 - 1]), ("i64", [-(2**63), 2**63 - 1]):
        assert device.array(values, dtype).numpy().tolist() == values
    assert device.array([10**30], "f32").numpy()[0] == np.float32(1e30)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.reshape(2.5),
        lambda x: x.transpose("a", 0),
        lambda x: x.transpose(1.0, 0.0),
        lambda x: x.view(object),
        lambda x: x.device.empty(1, stream="s"),
        lambda x: x.device.array([1], stream=-1),
        lambda x: x.device.zeros(1, stream=1.5),
        lambda x: x.device.capture(3),
        lambda x: x[1.5],
        lambda x: x[[0, 1]],
        lambda x: x[True],
        lambda x: x[::0],
    ],
)
def test_other_mistakes_raise_our_errors(device, mistake):
    with pytest.raises(bc.Error):
        mistake(device.zeros((2, 2)))


def test_a_device_array_is_never_validated_and_bad_indices_are_skipped(device):
    """On cpu too, where its elements are in reach."""
    ones, wide = device.array(np.ones((2, 8), "f4")), device.array([1, 2**40])
    assert bc.dense.embedding(wide, ones).numpy()[:, 0].tolist() == [1, 0]
    assert bc.count_tokens(device.zeros((2, 2), "i32"), wide).numpy().tolist() == [[0, 1], [0, 0]]
    assert bc.moe_route(wide[None], 2).offsets.numpy().tolist() == [0, 0, 1]
    assert bc.sample(ones, top_k=1, temperature=device.array([1.0, -1.0])).numpy().tolist() == [0, -1]
    pages = [device.zeros((1, 2, 1, 8)) for _ in "kv"]
    bc.append_kv(ones[:, None], ones[:, None], *pages, wide)
    assert pages[0].numpy()[0, :, 0, 0].tolist() == [0, 1]


def test_copies_that_go_in_pieces(wgpu, monkeypatch):
    monkeypatch.setattr(sys.modules[type(wgpu).__module__], "_COPY_BYTES", 100_000)
    values, array = np.arange(90_001, dtype="i4"), wgpu.zeros(90_004, "i32")
    array[2:-1].set(values)
    assert array.numpy().tolist() == [0, 0, *values.tolist(), 0]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # destructors of half-made objects
def test_an_interrupt_anywhere_in_a_call_and_its_read_back_spares_the_device(wgpu):
    x = wgpu.array([1.0, 2.0])

    def interrupted_at(entry):
        entries = itertools.count()

        def trace(frame, event, argument):
            # Python only prints what a destructor or a weak reference's callback raises.
            callers = [caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)]
            if not {"__del__", "remove", "_remove"} & set(callers) and next(entries) == entry:
                raise KeyboardInterrupt

        try:
            sys.settrace(trace)
            bc.dense.cast(x, "f16").numpy()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        assert next(entries) <= entry, "the interrupt was swallowed"
        return False

    for entry in itertools.count():
        assert bc.dense.cast(x, "f16").numpy().tolist() == [1, 2]
        if not interrupted_at(entry):
            break
    assert entry > 50


def test_an_array_that_is_already_on_the_device_is_viewed(device):
    x = device.array([1, 2, 3])
    device.array(x, x.dtype).set(7)
    assert x.numpy().tolist() == [7, 7, 7]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_array_is_pickled_by_value_and_a_device_by_name(device, duplicate):
    x = device.array([[1, 2], [3, 4]], "bfloat16")
    twin = duplicate(x[:, 1])
    x.set(0)
    assert (twin.numpy().tolist(), twin.dtype) == ([2, 4], x.dtype)
    assert twin.device is duplicate(device) is device
    with pytest.raises(bc.Unsupported, match="cannot be copied"):
        duplicate(bc.PagedKVCache(num_layers=1, num_kv_heads=1, head_dim=8, num_pages=1, device="cpu"))


def test_an_index_out_of_range_is_refused_and_still_ends_a_loop(device):
    x = device.zeros((2, 3))
    for index in (2, -3, (0, 3), (0, 0, 0), 10**30):
        with pytest.raises(bc.InvalidInput, match=r"shape \(2, 3\)"):
            x[index]
    assert [row.shape for row in x] == [(3,), (3,)]


def test_two_threads_set_columns_of_one_array(gpu, monkeypatch):
    x, write = gpu.zeros((4, 2), "int32"), gpu._write_bytes
    other = threading.Thread(target=x[:, 1].set, args=(2,))

    def let_the_other_go_first(*arguments):
        if threading.current_thread() is not other:
            other.start()
            other.join(0.2)
        write(*arguments)

    monkeypatch.setattr(gpu, "_write_bytes", let_the_other_go_first)
    x[:, 0].set(1)
    other.join()
    assert x.numpy().tolist() == [[1, 2]] * 4


def test_an_interrupted_submit_keeps_the_ops_that_had_returned(wgpu, monkeypatch):
    def interrupt_once():
        monkeypatch.undo()
        raise KeyboardInterrupt

    counts, ids = wgpu.zeros((1, 4), "int32"), wgpu.array([2], "int32")
    with pytest.raises(KeyboardInterrupt), wgpu.batch():
        bc.count_tokens(counts, ids)
        monkeypatch.setattr(wgpu._gpu, "create_command_encoder", interrupt_once)
    assert counts.numpy().tolist() == [[0, 0, 1, 0]]
