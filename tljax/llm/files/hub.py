"""Fetching a checkpoint or one GGUF from a Hugging Face repository."""

import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tljax._extras import require
from tljax.llm.files.disk import read_json
from tljax.llm.files.pretrained.folder import check_checkpoint
from tljax.llm.files.pretrained.modules import MODULE_SETTINGS, MODULES, module_files
from tljax.llm.files.pretrained.safetensors import INDEX, SINGLE, weight_files
from tljax.llm.files.pretrained.tokenizer import NAMED_TEMPLATES, VOCABULARIES
from tljax.llm.files.reader import SHARD_NAME, shard_names

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[\w.-]+))?", re.ASCII)
_DEFAULT_TAG = "Q4_K_M"
_TIMEOUT_SECONDS = 5
# GGUF files that go beside a model: vision towers, drafts and importance matrices.
_COMPANIONS = re.compile(r"mmproj|^(mtp|draft)-|dflash-|dspark-|eagle3-|^imatrix|[._]imatrix\.gguf$", re.I)
_SETTINGS = (
    "config",
    "generation_config",
    "tokenizer_config",
    "added_tokens",
    "special_tokens_map",
    "chat_template",
)
_SMALL_FILES = (
    *(f"{name}.json" for name in _SETTINGS),
    *VOCABULARIES,
    "merges.txt",
    "chat_template.jinja",
    INDEX,
    MODULES,
)
_NO_SUCH_MODEL = (
    FileNotFoundError,
    "there is no such file or folder, and no such model on the hub; for a private one, check HF_TOKEN",
)
# By the hub's error code, or else the HTTP status.
_REFUSALS: dict[str | int, tuple[type[OSError], str]] = {
    "GatedRepo": (PermissionError, "it is gated: accept its terms on the hub, then run `hf auth login`"),
    "EntryNotFound": (FileNotFoundError, "it lacks a file that the model needs: {url}"),
    401: _NO_SUCH_MODEL,
    403: (PermissionError, "the hub or a proxy refused access"),
    404: _NO_SUCH_MODEL,
}
_OTHER = (OSError, "try again later")


def is_hub_id(name: str) -> bool:
    match = _HUB_ID.fullmatch(name)
    return match is not None and (match["tag"] is not None or not name.endswith((".gguf", ".safetensors")))


def fetch(name: str) -> Path:
    """The local path of `owner/repo[:tag]`. A whole copy in the cache is used without asking the hub."""
    repo, _, tag = name.partition(":")
    hub = require("huggingface_hub")
    try:
        snapshot = Path(hub.snapshot_download(repo, local_files_only=True, allow_patterns=[]))
        cached = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    except FileNotFoundError:
        snapshot, cached = Path(), set()
    # The cache also notes the files that a repository does not have.
    small = (*_SMALL_FILES, *MODULE_SETTINGS * (MODULES in cached))
    unknown = [name for name in small if hub.try_to_load_from_cache(repo, name) is None]
    has_weights = not tag and "config.json" in cached and cached.issuperset(_needed(snapshot))
    if has_weights and not unknown:
        return snapshot
    whole = [first for first in _ggufs(cached, tag) if cached.issuperset(shard_names(first))]
    if tag and whole:
        return snapshot / whole[0]
    try:
        with _in_one_line(repo):
            names = {file.rfilename for file in hub.model_info(repo, timeout=_TIMEOUT_SECONDS).siblings or ()}
    except OSError as error:
        if has_weights and not cached.isdisjoint(VOCABULARIES):
            template = read_json(snapshot / "tokenizer_config.json").get("chat_template")
            if not template and "chat_template.jinja" in unknown:
                message = f"the cached {repo} has no chat template, and may be incomplete: {error}"
                warnings.warn(message, stacklevel=2)
            return snapshot
        # Without a tag only the hub knows which file is meant, so the cache is the second choice.
        if not whole:
            raise
        return snapshot / (_ggufs(whole, _DEFAULT_TAG) or whole)[0]
    if not tag and "config.json" in names and (SINGLE in names or INDEX in names):
        return _download_checkpoint(repo, names)
    if not tag and "adapter_config.json" in names:
        raise ValueError(f"{repo} is a LoRA adapter, not a model: give its base model")
    return _download(repo, shard_names(_choose_gguf(repo, tag, names)))


def _download_checkpoint(repo: str, names: Collection[str]) -> Path:
    templates = [name for name in names if name.startswith(f"{NAMED_TEMPLATES}/")]
    small = (*_SMALL_FILES, *MODULE_SETTINGS * (MODULES in names))
    folder = _download(repo, [name for name in small if name in names] + templates).parent
    for absent in (name for name in small if name not in names):
        with suppress(OSError):  # Asking makes the cache note that there is no such file.
            _download(repo, [absent])
    if settings := [name for name in module_files(folder) if name.endswith(".json")]:
        _download(repo, settings)
    check_checkpoint(folder)
    _download(repo, _needed(folder))
    return folder


def _needed(folder: Path) -> list[str]:
    """The files that the small ones name."""
    return module_files(folder) + weight_files(folder)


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


def _download(repo: str, names: list[str]) -> Path:
    """Download the files in order and return the first."""
    with _in_one_line(repo):
        paths = [require("huggingface_hub").hf_hub_download(repo, name) for name in names]
    return Path(paths[0])


@contextmanager
def _in_one_line(repo: str) -> Iterator[None]:
    """huggingface_hub's errors are paragraphs, and their types depend on its HTTP library."""
    try:
        yield
    except Exception as error:
        # A download reports a refusal as the cause of "no network".
        response = getattr(error.__cause__, "response", None)
        if (response := getattr(error, "response", response)) is None:
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise ConnectionError(f"cannot download {repo}, and it is not in the cache: {reason}") from error
        status = response.status_code
        kind, reason = _REFUSALS.get(response.headers.get("X-Error-Code")) or _REFUSALS.get(status, _OTHER)
        raise kind(f"cannot download {repo} (HTTP {status}): {reason.format(url=response.url)}") from error
