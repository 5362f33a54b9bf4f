"""The cache of compiled CUDA kernels on disk, which processes share with no lock."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from prerequisites import require_module

import baracuda as bc

SOURCE = 'extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }'
CHILD = f"""
import os, pathlib, sys
from baracuda.backends.cuda import compiler
die = lambda *_: os._exit(9)
print(flush=True)
exec(sys.stdin.read())
sys.stdout.buffer.write(compiler.cached_cubin({SOURCE!r}, "twice", 80))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BARACUDA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiler(folder):
    return require_module("baracuda.backends.cuda.compiler")


@pytest.fixture
def cubin(compiler):
    return compiler.compile_cubin(SOURCE, "twice", 80)[0]


@pytest.fixture
def compiles(compiler, cubin):
    with mock.patch.object(compiler, "compile_cubin", wraps=compiler.compile_cubin) as spy:
        yield spy


def run_together(count, first=""):
    """The exit status and output of processes that run `first`, and then ask for the kernel at the same moment."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, "cwd": Path(__file__).parents[1]}
    children = [subprocess.Popen([sys.executable, "-c", CHILD], **pipes) for _ in range(count)]
    for child in children:
        child.stdout.readline()
    for child in children:
        with child.stdin:
            child.stdin.write(first.encode())
    outputs = []
    for child in children:
        with child.stdout:
            outputs.append(child.stdout.read())
    return [(child.wait(), output) for child, output in zip(children, outputs, strict=True)]


def test_8_processes_on_an_empty_cache(compiler, folder, cubin, compiles):
    assert run_together(8) == [(0, cubin)] * 8
    assert len(list(folder.iterdir())) == 1
    assert compiler.cached_cubin(SOURCE, "twice", 80) == cubin
    assert compiles.call_count == 0


def test_an_entry_is_for_one_source_target_compiler_and_flags(compiler, compiles, monkeypatch):
    requests = [(SOURCE, "twice", 80), (SOURCE, "twice", 90), (SOURCE.replace("2", "3"), "twice", 80)]
    assert len({compiler.cached_cubin(*request) for request in requests * 2}) == compiles.call_count == 3
    monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", lambda: (0, 99, 0))
    compiler.cached_cubin(*requests[0])
    monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "-lineinfo"))
    compiler.cached_cubin(*requests[0])
    assert compiles.call_count == 5


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[: len(entry) // 2], lambda entry: entry[:-1] + bytes([entry[-1] ^ 1])],
    ids=["empty", "truncated", "one-bit"],
)
def test_a_damaged_entry_is_replaced(compiler, folder, cubin, compiles, damage):
    compiler.cached_cubin(SOURCE, "twice", 80)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiler.cached_cubin(SOURCE, "twice", 80) for _ in range(2)] == [cubin] * 2
    assert compiles.call_count == 2


@pytest.mark.parametrize("place", ["compiler.nvrtc.nvrtcGetCUBIN", "pathlib.Path.replace"])
def test_a_process_that_dies_on_the_way_blocks_no_other(compiler, cubin, compiles, place):
    assert run_together(1, f"{place} = die") == [(9, b"")]
    assert [compiler.cached_cubin(SOURCE, "twice", 80) for _ in range(2)] == [cubin] * 2
    assert compiles.call_count == 1


def test_a_read_only_folder_is_still_read(compiler, folder, cubin, compiles):
    compiler.cached_cubin(SOURCE, "twice", 80)
    # A folder's mode does not stop root.
    with mock.patch("os.mkdir", side_effect=PermissionError):
        assert compiler.cached_cubin(SOURCE, "twice", 80) == cubin
        assert compiler.cached_cubin(SOURCE, "twice", 90).startswith(b"\x7fELF")
    assert (compiles.call_count, len(list(folder.iterdir()))) == (2, 1)


def test_a_folder_that_cannot_be_made(compiler, folder, cubin):
    folder.write_text("a file")
    assert compiler.cached_cubin(SOURCE, "twice", 80) == cubin


def test_a_failed_compile_gives_the_report_and_no_entry(compiler, folder):
    with pytest.raises(bc.Error, match=r"(?s)twice: .* sm_90a.*nowhere"):
        compiler.cached_cubin(SOURCE.replace("2", "nowhere"), "twice", 90)
    assert not folder.exists()


def test_an_empty_log_is_not_written_into_a_shared_bytes_object(compiler):
    def write_empty_log(program, log):
        assert isinstance(log, bytearray)  # Python keeps one object for each bytes value of length 1

    with mock.patch.multiple(
        compiler.nvrtc, nvrtcGetProgramLogSize=lambda _: (0, 1), nvrtcGetProgramLog=write_empty_log
    ):
        assert compiler.compile_cubin(SOURCE, "twice", 80)[1] == ""
