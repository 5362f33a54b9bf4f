"""CUDA source to cubin through NVRTC, with a cache on disk. It needs no GPU."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from cuda.bindings import nvrtc

from baracuda.errors import Error, Unsupported

_DIGEST_BYTES = 32
_FLAGS = ("-std=c++17", "--ptxas-options=-v", "-diag-suppress=177,550")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "baracuda"
    return Path(os.environ.get("BARACUDA_CACHE") or default)


def target_for(arch: int) -> str:
    """The card's own target, or else the first of its generation, whose code it also runs."""
    known = nvrtc.nvrtcGetSupportedArchs()[1]
    for candidate in (arch, arch - arch % 10):
        if candidate in known:
            return "sm_90a" if candidate == 90 else f"sm_{candidate}"
    major, minor = nvrtc.nvrtcVersion()[1:]
    raise Unsupported(
        f"NVRTC {major}.{minor} compiles for sm_{min(known)} to sm_{max(known)}, and for nothing that sm_{arch} runs; "
        "install baracuda[cuda13] with a newer NVRTC"
    )


def _flags(arch: int) -> list[str]:
    return [f"-arch={target_for(arch)}", *_FLAGS]


def compile_cubin(source: str, name: str, arch: int) -> tuple[bytes, str]:
    """The cubin, and the compiler's report of registers and spills."""
    options = [flag.encode() for flag in _flags(arch)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.decode(errors="replace").rstrip("\0")
        if status:
            raise Error(f"{name}: NVRTC could not compile it for {target_for(arch)}:\n{report}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(source: str, name: str, arch: int) -> bytes:
    """Processes share the cache with no lock: an entry appears by atomic rename and carries its own digest."""
    key = hashlib.sha256(f"{nvrtc.nvrtcVersion()[1:]} {_flags(arch)} {source}".encode()).hexdigest()[:32]
    path = cache_folder() / f"{name}-{key}.cubin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    cubin, _ = compile_cubin(source, name, arch)
    # A folder that cannot be written only costs the next process a compile.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            staged = Path(staging, path.name)
            staged.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            staged.replace(path)
    return cubin
