"""The header of one GGUF file: its metadata, and where its tensors lie."""

import math
import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from baracuda.errors import InvalidInput, Unsupported

from ..files import DAMAGED, ModelFiles, models_extra
from ..tensors import Shape

# A header is mostly the vocabulary: 2 to 16 MB.
_HEADER_SIZES = (4 << 20, 16 << 20, 128 << 20)
_VERSIONS = (2, 3)
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Entry:
    """A tensor. `shape` is in NumPy's order and counts values, and `offset` is from the start of the file."""

    file_name: str
    type: str
    shape: Shape
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: dict[str, Entry]


def read_header(files: ModelFiles, file_name: str) -> Header:
    """A file that is still on the hub stays there: only its beginning is fetched."""
    path = files.folder / file_name
    if files.is_local or path.exists():
        with files.reading(file_name, DAMAGED):
            header = _parse(path, file_name)
        check_length(files, path, list(header.entries.values()))
        return header
    for size in _HEADER_SIZES:
        beginning = files.peek(file_name, 0, size)
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder, files.reading(file_name, DAMAGED):
            path = Path(folder, "header")
            path.write_bytes(beginning)
            try:
                return _parse(path, file_name)
            except EOFError:
                if len(beginning) < size:
                    raise
    raise Unsupported(f"model: expected the header of {file_name} to be under {_HEADER_SIZES[-1] >> 20} MiB")


def check_length(files: ModelFiles, path: Path, entries: list[Entry]) -> None:
    needed, size = max((entry.offset + entry.nbytes for entry in entries), default=0), path.stat().st_size
    if size < needed:
        raise InvalidInput(
            f"model: cannot read {path.name} of {files.name}: its tensors need {needed} bytes, and it has {size}; "
            + DAMAGED
        )


def _parse(path: Path, file_name: str) -> Header:
    with path.open("rb") as file:
        _check_version(file.read(8), file_name)
    gguf, reader = models_extra("gguf"), _reader_class()(path)
    metadata = {
        key: field.parts[-1] if field.types[0] == gguf.GGUFValueType.ARRAY else field.contents()
        for key, field in reader.fields.items()
    }
    entries: dict[str, Entry] = {}
    end = 0
    for field in sorted(reader.tensor_fields, key=lambda field: int(field.parts[-1][0])):
        extents, (code,), (offset,) = (part.tolist() for part in field.parts[-3:])
        if code not in gguf.GGML_QUANT_SIZES:
            raise Unsupported(f"model: {field.name} in {file_name} has the unknown tensor type {code}")
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[code]
        if field.name in entries or not extents or extents[0] % block_values:
            raise ValueError(f"{field.name} is listed twice, or its rows are not whole blocks")
        # ggml packs tensors end to end, so a wrong offset, shape or type shows here.
        if offset != end + -end % int(reader.alignment):
            raise ValueError(f"{field.name} does not begin where the tensor before it ends")
        nbytes = math.prod(extents) // block_values * block_bytes
        type_name = gguf.GGMLQuantizationType(code).name
        entries[field.name] = Entry(
            file_name, type_name, tuple(extents[::-1]), int(reader.data_offset) + offset, nbytes
        )
        end = offset + nbytes
    return Header(metadata, entries)


def _check_version(beginning: bytes, file_name: str) -> None:
    """Such a file is not damaged, so downloading it again would not help."""
    if len(beginning) < 8 or not beginning.startswith(b"GGUF"):
        return
    if int.from_bytes(beginning[4:], "big") in _VERSIONS:
        raise Unsupported(f"model: expected {file_name} to be little-endian, got a big-endian file")
    if (version := int.from_bytes(beginning[4:], "little")) not in _VERSIONS:
        raise Unsupported(f"model: expected {file_name} to be GGUF of version 2 or 3, got version {version}")


@cache
def _reader_class() -> Any:
    gguf = models_extra("gguf")
    kinds = gguf.GGUFValueType

    class HeaderReader(gguf.GGUFReader):  # type: ignore[name-defined,misc]
        """The package's reader, but it stops at the end of the file, takes a list at once, and maps no tensor.

        Left as it is, it makes two arrays of each token, which takes many seconds and most of a gigabyte.
        """

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            self._reach(int(offset) + np.dtype(dtype).itemsize * int(count))
            return super()._get(offset, dtype, count, override_order)

        def _get_field_parts(self, start: int, raw_type: int) -> Any:
            if raw_type != kinds.ARRAY:
                return super()._get_field_parts(start, raw_type)
            kind, count = kinds(self._get(start, np.uint32)[0]), int(self._get(start + 4, np.uint64)[0])
            if kind == kinds.STRING:
                items, end = self._strings(start + 12, count)
            elif kind == kinds.ARRAY:
                raise ValueError("its metadata has a list of lists")
            else:
                numbers = self._get(start + 12, self.gguf_scalar_to_np[kind], count)
                items, end = numbers.tolist(), start + 12 + numbers.nbytes
            return end - start, [items], [0], [kinds.ARRAY, kind]

        def _build_tensors(self, _: int, fields: list[Any]) -> None:
            self.tensor_fields = fields

        def _strings(self, end: int, count: int) -> tuple[list[str], int]:
            data, strings = memoryview(self.data), []
            self._reach(end + _LENGTH.size * count)
            for _ in range(count):
                start = self._reach(end + _LENGTH.size)
                end = self._reach(start + _LENGTH.unpack_from(data, end)[0])
                strings.append(str(data[start:end], "utf-8"))
            return strings, end

        def _reach(self, end: int) -> int:
            if end > len(self.data):
                raise EOFError("its header runs past the end of the file")
            return end

    return HeaderReader
