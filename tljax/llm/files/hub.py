"""Fetching a checkpoint or one GGUF from a Hugging Face repository."""

import contextlib
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tljax._extras import require
from tljax.llm.files.disk import read_json
from tljax.llm.files.pretrained.folder import check_checkpoint
from tljax.llm.files.pretrained.safetensors import INDEX, SINGLE, weight_files
from tljax.llm.files.reader import SHARD_NAME, shard_names

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[\w.-]+))?", re.ASCII)
_DEFAULT_TAG = "Q4_K_M"
_TIMEOUT_SECONDS = 5
# GGUF files that go beside a model: vision towers, drafts and importance matrices.
_COMPANIONS = re.compile(r"mmproj|^(mtp|draft)-|dflash-|dspark-|eagle3-|^imatrix|[._]imatrix\.gguf$", re.I)
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
)
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def is_hub_id(name: str) -> bool:
    match = _HUB_ID.fullmatch(name)
    return match is not None and (match["tag"] is not None or not name.endswith((".gguf", ".safetensors")))


def fetch(name: str) -> Path:
    """The local path of `owner/repo[:tag]`. A whole copy in the cache is used without asking the hub."""
    repo, _, tag = name.partition(":")
    snapshot, cached = _cached_files(repo)
    has_weights = not tag and "config.json" in cached and cached.issuperset(weight_files(snapshot))
    if has_weights and all(_is_settled(repo, name) for name in _SMALL_FILES):
        return snapshot
    whole = [first for first in _ggufs(cached, tag) if cached.issuperset(shard_names(first))]
    if tag and whole:
        return snapshot / whole[0]
    try:
        names = _list_files(repo)
    except OSError as error:
        if has_weights and not cached.isdisjoint(_VOCABULARIES):
            _warn_if_no_template(repo, snapshot, error)
            return snapshot
        # Without a tag only the hub knows which file is meant, so the cache is the second choice.
        if not whole:
            raise
        return snapshot / (_ggufs(whole, _DEFAULT_TAG) or whole)[0]
    if not tag and "config.json" in names and (SINGLE in names or INDEX in names):
        folder = _download(repo, [name for name in _SMALL_FILES if name in names]).parent
        for absent in (name for name in _SMALL_FILES if name not in names):
            with contextlib.suppress(OSError):  # Asking makes the cache note that there is no such file.
                _download(repo, [absent])
        check_checkpoint(folder)
        _download(repo, weight_files(folder))
        return folder
    if not tag and "adapter_config.json" in names:
        raise ValueError(f"{repo} is a LoRA adapter, not a model: give its base model")
    return _download(repo, shard_names(_choose_gguf(repo, tag, names)))


def _cached_files(repo: str) -> tuple[Path, set[str]]:
    """The cache's folder for the main branch, and the files that have arrived in it."""
    try:
        snapshot = Path(
            require("huggingface_hub").snapshot_download(repo, local_files_only=True, allow_patterns=[])
        )
    except FileNotFoundError:
        return Path(), set()
    return snapshot, {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}


def _is_settled(repo: str, name: str) -> bool:
    """Whether the cache has the file, or knows that the repository does not."""
    return require("huggingface_hub").try_to_load_from_cache(repo, name) is not None


def _warn_if_no_template(repo: str, snapshot: Path, error: OSError) -> None:
    has_one = read_json(snapshot / "tokenizer_config.json").get("chat_template")
    if not has_one and not _is_settled(repo, "chat_template.jinja"):
        warnings.warn(f"the cached {repo} has no chat template, and may be incomplete: {error}", stacklevel=2)


def _ggufs(names: Collection[str], tag: str = "") -> list[str]:
    """The first shard of each model whose name has `tag`, plainest name first."""
    # An underscore does not end a tag: Q6_K must not pick Q6_K_L.
    tagged = re.compile(rf"(?:^|[-._/]){re.escape(tag)}(?:[-./]|$)" if tag else "", re.IGNORECASE)
    firsts = {
        shard_names(name)[0]
        for name in names
        if name.endswith(".gguf") and not _COMPANIONS.search(Path(name).name)
    }
    return sorted(filter(tagged.search, firsts), key=lambda name: (len(name), name))


def _choose_gguf(repo: str, tag: str, names: Collection[str]) -> str:
    offered = _ggufs(names)
    if not offered:
        hint = f"leave out :{tag} to load a checkpoint" if tag else "nor has it a safetensors checkpoint"
        raise ValueError(f"{repo} has no GGUF file; {hint}")
    if matches := _ggufs(names, tag or _DEFAULT_TAG):
        return matches[0]
    if not tag and len(offered) == 1:
        return offered[0]
    stems = (match["stem"] if (match := SHARD_NAME.fullmatch(name)) else name[:-5] for name in offered)
    tags = sorted({re.split(r"[-./]", stem)[-1] for stem in stems})
    raise ValueError(
        f"{repo} has no {tag or _DEFAULT_TAG} file; name one of {', '.join(tags)} as {repo}:TYPE"
    )


def _list_files(repo: str) -> set[str]:
    try:
        return {
            file.rfilename
            for file in require("huggingface_hub").model_info(repo, timeout=_TIMEOUT_SECONDS).siblings or ()
        }
    except Exception as error:  # the hub's HTTP library, and so its exceptions, differ between versions
        raise _explain(repo, error) from error


def _download(repo: str, names: list[str]) -> Path:
    """Download the files in order and return the first."""
    download = require("huggingface_hub").hf_hub_download
    try:
        paths = [download(repo, name) for name in names]
    except Exception as error:
        raise _explain(repo, error) from error
    return Path(paths[0])


def _explain(repo: str, error: Exception) -> OSError:
    errors = require("huggingface_hub.errors")
    if isinstance(error.__cause__, errors.HfHubHTTPError):  # A download hides a refusal in "no network".
        error = error.__cause__
    response: Any = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(f"{repo} is gated: accept its terms on the hub, then run `hf auth login`")
    if isinstance(error, errors.EntryNotFoundError) and status == 404:
        return FileNotFoundError(f"{repo} lacks a file that the model needs: {response.url}")
    if status == 401 and "authorization" in response.request.headers:
        return PermissionError(
            f"cannot download {repo}: the hub refused your token; check HF_TOKEN, or run `hf auth login`"
        )
    if status == 403:
        return PermissionError(f"cannot download {repo}: the hub or a proxy refused access (HTTP 403)")
    if status in (401, 404):
        return FileNotFoundError(
            f"{repo}: no such file or folder, and no such model on the hub (HTTP {status})"
        )
    if status is not None:
        return OSError(f"cannot download {repo}: the hub answered HTTP {status}; try again later")
    reason = next(iter(str(error).splitlines()), "") or type(error).__name__
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return OSError(f"cannot store {repo} in the cache: {reason}")
    return ConnectionError(
        f"cannot download {repo}: no network connection to the hub, and no local copy ({reason})"
    )
