"""Fetching a checkpoint or one GGUF from a Hugging Face repository."""

import re
from collections.abc import Collection
from pathlib import Path

from tljax._extras import require
from tljax.llm.files.pretrained.safetensors import INDEX, SINGLE, weight_files
from tljax.llm.files.reader import SHARD_NAME, shard_names

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[\w.-]+))?", re.ASCII)
_DEFAULT_TAG = "Q4_K_M"
_TIMEOUT_SECONDS = 5
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
)


def is_hub_id(name: str) -> bool:
    match = _HUB_ID.fullmatch(name)
    return match is not None and (match["tag"] is not None or not name.endswith((".gguf", ".safetensors")))


def fetch(name: str) -> Path:
    """The local path of `owner/repo[:tag]`. A whole copy in the cache is used without asking the hub."""
    repo, _, tag = name.partition(":")
    snapshot, cached = _cached_files(repo)
    if not tag and _is_whole_checkpoint(snapshot, cached):
        return snapshot
    whole = [first for first in _ggufs(cached, tag) if cached.issuperset(shard_names(first))]
    if tag and whole:
        return snapshot / whole[0]
    try:
        names = _list_files(repo)
    except OSError:
        # Without a tag only the hub knows which file is meant, so the cache is the second choice.
        if not whole:
            raise
        return snapshot / (_ggufs(whole, _DEFAULT_TAG) or whole)[0]
    if not tag and "config.json" in names and (SINGLE in names or INDEX in names):
        # The weights come last, so that their presence in the cache vouches for the rest.
        folder = _download(repo, [name for name in _SMALL_FILES if name in names]).parent
        _download(repo, weight_files(folder))
        return folder
    if not tag and "adapter_config.json" in names:
        raise ValueError(f"{repo} is a LoRA adapter, not a model: give its base model")
    return _download(repo, shard_names(_choose_gguf(repo, tag, names)))


def _cached_files(repo: str) -> tuple[Path, set[str]]:
    """The cache's folder for the main branch, and the files that have arrived in it."""
    root = Path(require("huggingface_hub.constants").HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    main = root / "refs" / "main"
    if not main.is_file():
        return root, set()
    snapshot = root / "snapshots" / main.read_text().strip()
    return snapshot, {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}


def _is_whole_checkpoint(folder: Path, names: set[str]) -> bool:
    has_vocabulary = not names.isdisjoint({"tokenizer.json", "tokenizer.model"})
    return has_vocabulary and names >= {"config.json", "tokenizer_config.json", *weight_files(folder)}


def _ggufs(names: Collection[str], tag: str = "") -> list[str]:
    """The first shard of each model whose name has `tag`, plainest name first."""
    # An underscore does not end a tag: Q6_K must not pick Q6_K_L.
    tagged = re.compile(rf"(?:^|[-._/]){re.escape(tag)}(?:[-./]|$)" if tag else "", re.IGNORECASE)
    firsts = {
        shard_names(name)[0] for name in names if name.endswith(".gguf") and "mmproj" not in name.lower()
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
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(f"{repo} is gated: accept its terms on the hub, then run `hf auth login`")
    if isinstance(error, errors.EntryNotFoundError) and status == 404:
        return FileNotFoundError(f"{repo} lacks a file that the model needs: {error.response.url}")
    if status in (401, 403, 404):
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
