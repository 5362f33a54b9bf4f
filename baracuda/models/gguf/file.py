"""A GGUF model, in one file or split, found from a path or from `owner/repo:Q4_K_M`."""

import os
import re
from pathlib import Path
from typing import Any

from baracuda.errors import InvalidInput, Unsupported

from ..files import DAMAGED, ModelFiles
from .header import Entry, read_header

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
BLOCK_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4")

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
# Beside a model's file, a repository may have a draft model's, or another mix of types under the same tag.
_VARIANT = re.compile(r"(^|/)(mtp|eagle3|dflash)-|-UD-")
_REQUIRED: Any = object()


class GGUFFile:
    """The metadata of the first part, and the tensors of all."""

    def __init__(self, name: str, files: ModelFiles, file_name: str) -> None:
        self.name, self.files = name, files
        parts = _parts(file_name)
        if files.is_local and (missing := [part for part in parts if not files.has(part)]):
            raise InvalidInput(f"model: expected the file {files.folder / missing[0]}")
        headers = [read_header(files, part) for part in parts]
        self.metadata = headers[0].metadata
        self.entries: dict[str, Entry] = {key: entry for header in headers for key, entry in header.entries.items()}
        if (count := self.value("split.count", int, 0) or 1) != len(parts):
            raise InvalidInput(
                f"model: {file_name} is one of {count} parts; expected their names to end in -00001-of-{count:05}.gguf "
                "and so on"
            )
        listed = sum(len(header.entries) for header in headers)
        if not listed == len(self.entries) == self.value("split.tensors.count", int, listed):
            raise InvalidInput(f"model: the parts of {name} do not belong together; download them again")
        for key, entry in self.entries.items():
            if entry.type not in FLOAT_TYPES and entry.type not in BLOCK_TYPES:
                known = ", ".join([*FLOAT_TYPES, *BLOCK_TYPES])
                raise Unsupported(f"model: expected tensors of {known} in {name}, got {entry.type} for {key}")

    def value(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self.metadata:
            if default is _REQUIRED:
                raise InvalidInput(f"model: expected {key} in the metadata of {self.name}")
            return default
        value = self.metadata[key]
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise InvalidInput(f"model: expected {key} in {self.name} to be of type {kind.__name__}, got {value!r:.80}")
        return value

    def values(self, key: str, kind: type, default: Any = _REQUIRED) -> list[Any]:
        items: list[Any] = self.value(key, list, default)
        if items and type(items[0]) is not kind:
            raise InvalidInput(f"model: expected {key} in {self.name} to be a list of {kind.__name__}; {DAMAGED}")
        return items


def open_gguf(name: str) -> GGUFFile | None:
    """None if `name` is of another kind of checkpoint."""
    if os.path.isdir(name):
        return None
    repository, colon, tag = name.rpartition(":")
    is_tagged = colon and len(repository) > 1 and not os.path.isfile(name)  # One letter is a Windows drive.
    if is_tagged:
        files = ModelFiles(repository)
        return GGUFFile(name, files, _tagged_file(files, tag))
    if name.lower().endswith(".gguf") or _has_magic(name):
        if not os.path.isfile(name):
            raise InvalidInput(f"model: there is no file {name}; a GGUF model on the hub is named as owner/repo:Q4_K_M")
        return GGUFFile(name, ModelFiles(str(Path(name).absolute().parent)), Path(name).name)
    return None


def _has_magic(name: str) -> bool:
    """Some tools keep their models under a hash, with no extension."""
    if not os.path.isfile(name):
        return False
    with open(name, "rb") as file:
        return file.read(4) == b"GGUF"


def _parts(file_name: str) -> list[str]:
    match = _PART.fullmatch(file_name)
    if not match or not int(match["count"]):
        return [file_name]
    return [f"{match['stem']}-{part + 1:05}-of-{match['count']}.gguf" for part in range(int(match["count"]))]


def _tagged_file(files: ModelFiles, tag: str) -> str:
    """The file that is named `tag`, or whose name ends in it. An `mmproj` file is a model's vision encoder."""
    models: dict[str, str] = {}
    for file_name in sorted(files.names(), key=len):  # A whole file goes before the same model in parts.
        if _ENDING.search(file_name) and "mmproj" not in file_name.lower():
            models.setdefault(_ENDING.sub("", file_name), file_name)
    wanted = _ENDING.sub("", tag)
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}$", re.IGNORECASE)
    found = [wanted] if wanted in models else [stem for stem in models if ending.search(stem)]
    found = [stem for stem in found if not _VARIANT.search(stem)] or found
    if len(found) != 1:
        choices = ", ".join(sorted(found or models)) or "none"
        raise InvalidInput(f"model: expected one GGUF file for {tag!r} in {files.name}, which has {choices:.2000}")
    return models[found[0]]
