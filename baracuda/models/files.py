"""A checkpoint's files: a local folder, or a hub model whose weights are downloaded when they are first read."""

import importlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from http import HTTPStatus
from pathlib import Path
from types import ModuleType
from typing import Any

from baracuda.errors import InvalidInput, Unsupported

# All that is read of a hub model but its weights. Offline, a cached copy may lack the optional files.
_NEEDED_FILES = ["config.json", "generation_config.json", "*.index.json", "tokenizer*.json", "chat_template.jinja"]
_OPTIONAL_FILES = [
    "adapter_config.json",
    "hf_quant_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
DAMAGED = "it is cut short or damaged, so delete it and download it again"
_LFS_POINTER = b"version https://git-lfs"
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def models_extra(name: str) -> ModuleType:
    """Import a library of the `models` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unsupported(f"model: {name} is not installed; install baracuda[models]") from error


def readable(name: str) -> str:
    """Repositories of GGUF files often have a config.json too, and then seem to lack their weights."""
    return f"only safetensors and GGUF are read, and GGUF is named by its type, as in {name}:Q4_K_M"


class ModelFiles:
    def __init__(self, name: str) -> None:
        if os.path.isfile(name):
            raise InvalidInput(
                f"model: expected a hub id, a GGUF file or a folder with config.json, got the file {name}"
            )
        self.name = name
        self.is_local = os.path.isdir(name)
        self.folder = Path(name) if self.is_local else _snapshot(name)

    def has(self, file_name: str) -> bool:
        """A link whose target is gone counts, so that reading it fails and it is not silently left out."""
        return os.path.lexists(self.folder / file_name)

    def json(self, file_name: str) -> dict[str, Any]:
        """A JSON object; empty if there is no such file."""
        if not self.has(file_name):
            return {}
        with self.reading(file_name):
            content = json.loads((self.folder / file_name).read_bytes())
        if not isinstance(content, dict):
            raise InvalidInput(f"model: expected a JSON object in {self.folder / file_name}, got {content!r:.80}")
        return content

    def text(self, file_name: str) -> str:
        with self.reading(file_name):
            return (self.folder / file_name).read_text(encoding="utf-8")

    def names(self) -> list[str]:
        """Every file, downloaded or not; but only the downloaded ones where the hub is out of reach."""
        here = [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]
        if not self.is_local:
            with suppress(InvalidInput) if here else nullcontext(), _hub_errors(self.name, f"cannot list {self.name}"):
                return list(models_extra("huggingface_hub").list_repo_files(self.name, revision=self.folder.name))
        return here

    def peek(self, file_name: str, start: int, size: int) -> bytes:
        """Up to `size` bytes of a file of weights. It is downloaded only from a server that cannot send a part."""
        path = self.folder / file_name
        if not self.is_local and not path.exists():
            hub, utils = models_extra("huggingface_hub"), models_extra("huggingface_hub.utils")
            with _hub_errors(self.name, f"cannot download {file_name} of {self.name}"):
                url = hub.hf_hub_url(self.name, file_name, revision=self.folder.name)
                headers = {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
                options = {"follow_redirects": True, "timeout": hub.constants.HF_HUB_DOWNLOAD_TIMEOUT}
                with hub.get_session().stream(
                    "GET", url, headers=utils.build_hf_headers() | headers, **options
                ) as reply:
                    utils.hf_raise_for_status(reply)
                    if reply.status_code == HTTPStatus.PARTIAL_CONTENT:
                        return bytes(reply.read())
            path = self.fetch(file_name)
        with path.open("rb") as file:
            file.seek(start)
            return file.read(size)

    def offers(self, file_name: str) -> bool:
        """Whether this file of weights can be had. It is downloaded if need be."""
        try:
            return self.fetch(file_name).exists()
        except InvalidInput:  # Cached shards must load even where the hub is out of reach, or denies access.
            return False

    def fetch(self, file_name: str) -> Path:
        """The path of a file of weights, which is downloaded if need be."""
        if self.is_local:
            return self.folder / file_name
        hub = models_extra("huggingface_hub")
        with _hub_errors(self.name, f"cannot download {file_name} of {self.name}"):
            # A snapshot's folder is named after its commit, so the weights are those that its config describes.
            return Path(hub.hf_hub_download(self.name, file_name, revision=self.folder.name))

    @contextmanager
    def reading(self, file_name: str, remedy: str = "mend it or download it again") -> Iterator[None]:
        """Name the file, the cause and the remedy when a library fails to parse it."""
        try:
            yield
        except Unsupported:
            raise
        except Exception as error:  # tokenizers raises nothing more specific
            reason = f"{error}; {remedy}"
            if _is_lfs_pointer(self.folder / file_name):
                reason = "it is a Git LFS pointer; run `git lfs install` and `git lfs pull` in that folder"
            raise InvalidInput(f"model: cannot read {file_name} of {self.name}: {reason}") from error


def _snapshot(name: str) -> Path:
    hub, errors = models_extra("huggingface_hub"), models_extra("huggingface_hub.errors")

    class NoBar(models_extra("huggingface_hub.utils").tqdm):  # type: ignore[misc]
        """These files are small, and the hub shows its bars even when they are cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    with _hub_errors(name, f"{name!r} is neither a folder nor a reachable hub model"):
        try:
            return Path(hub.snapshot_download(name, allow_patterns=_NEEDED_FILES + _OPTIONAL_FILES, tqdm_class=NoBar))
        except errors.LocalEntryNotFoundError:
            with suppress(errors.LocalEntryNotFoundError):
                return Path(hub.snapshot_download(name, allow_patterns=_NEEDED_FILES, local_files_only=True))
            raise


def _is_lfs_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_LFS_POINTER)) == _LFS_POINTER
    except OSError:
        return False


@contextmanager
def _hub_errors(name: str, failure: str) -> Iterator[None]:
    errors = models_extra("huggingface_hub.errors")
    try:
        yield
    except errors.GatedRepoError as error:
        remedy = f"ask for access on its page on the hub, then {_LOG_IN}"
        raise InvalidInput(f"model: {name} is gated; {remedy}") from error
    except errors.RepositoryNotFoundError as error:
        raise InvalidInput(f"model: {failure}: check its spelling; if it is private, {_LOG_IN}") from error
    except errors.RemoteEntryNotFoundError as error:
        raise InvalidInput(f"model: {failure}: it has no such file, and {readable(name)}") from error
    except errors.HFValidationError as error:
        raise InvalidInput(f"model: {failure}: check its spelling; a hub id is owner/name") from error
    except Exception as error:  # The hub's client lets through the errors of httpx, of xet and of the disk.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        remedy = "check the connection and the free disk space, then try again; finished files are kept"
        if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403):
            remedy = f"access was denied, so {_LOG_IN}, with a token that may read it"
        reason = " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
        raise InvalidInput(f"model: {failure}: {reason:.300}; {remedy}") from error
