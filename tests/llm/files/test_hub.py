"""Hub ids, with the real client talking to a small stand-in for the hub on the loopback interface."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download

from tests.llm.embedding.tiny_encoders import write_folder
from tests.llm.files.test_checkpoint_tokenizer import write_tekken
from tests.llm.tiny_checkpoints import change_json, write_checkpoint, write_json
from tests.llm.tiny_models import tiny_model
from tljax.llm.files import hub as hub_module
from tljax.llm.files import open_model, write_gguf
from tljax.llm.files.loading import read_config

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        status, error, body = *hub.failure, b""
        if status == 200 and path == "/api/models/owner/repo":
            files = [file.relative_to(hub.folder) for file in hub.folder.rglob("*") if file.is_file()]
            body = json.dumps(
                {"id": "owner/repo", "siblings": [{"rfilename": str(f)} for f in files]}
            ).encode()
        elif status == 200:
            file = hub.folder / path.removeprefix("/owner/repo/resolve/").partition("/")[2]
            status, error, body = (
                (200, "", file.read_bytes()) if file.is_file() else (404, "EntryNotFound", b"")
            )
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    def point(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return point


@pytest.fixture
def hub(point_at, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests, server.failure = tmp_path / "repo", [], (200, "")
        server.folder.mkdir()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        point_at(server.server_port)
        yield server
        server.shutdown()


@pytest.fixture
def disconnect(point_at):
    """Points the client at a port of this test's own on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield lambda: point_at(closed.getsockname()[1])


def downloads(hub):
    return {path.split("/", 5)[5] for method, path in hub.requests if method == "GET" and "/resolve/" in path}


def offer_ggufs(hub, *names):
    metadata, tensors = tiny_model(layers=1)
    for name in names:
        write_gguf(hub.folder / name, metadata | {"general.name": name}, tensors)


def opened(source):
    return open_model(source).metadata["general.name"]


@pytest.mark.parametrize("shards", [1, 2])
def test_checkpoint_fetches_only_what_it_needs_and_then_opens_from_the_cache(hub, shards):
    needed = {path.name for path in write_checkpoint(hub.folder, shards=shards).iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "README.md", "repo-Q4_K_M.gguf"):
        (hub.folder / name).write_text("not needed")
    assert read_config(open_model("owner/repo")) == read_config(open_model(hub.folder))
    assert downloads(hub) == needed
    hub.requests.clear()
    assert opened("owner/repo") == "repo"
    assert hub.requests == []


def test_an_embedding_model_s_modules_are_fetched_too(hub):
    write_json(write_folder(hub.folder, "gemma-embedding", layers=1) / "sentence_bert_config.json", {})
    needed = {path.relative_to(hub.folder).as_posix() for path in hub.folder.rglob("*.*")}
    file = open_model("owner/repo")
    assert read_config(file) == read_config(open_model(hub.folder))
    assert downloads(hub) == needed
    hub.requests.clear()
    assert opened("owner/repo") == "repo" and hub.requests == []
    weights = file.path / "3_Dense" / "model.safetensors"
    weights.resolve().unlink(), weights.unlink()
    assert "dense_3.weight" in open_model("owner/repo").tensors


def test_interrupted_download_is_finished(hub):
    write_checkpoint(hub.folder, shards=2)
    shard = open_model("owner/repo").path / "model-00002-of-00002.safetensors"
    shard.resolve().unlink(), shard.unlink(), hub.requests.clear()
    assert read_config(open_model("owner/repo")).layers == 2
    assert downloads(hub) == {shard.name}


@pytest.mark.parametrize(
    ("suffix", "name"),
    [
        (":Q4_K_M", "m-Q4_K_M.gguf"),
        ("", "m-Q4_K_M.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":q6_k", "model.Q6_K.gguf"),
        (":F16", "model_f16.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_tag_fetches_one_quantization(hub, suffix, name):
    offer_ggufs(hub, "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q6_K_L.gguf", "model.Q6_K.gguf")
    offer_ggufs(hub, "m-BF16.gguf", "model_f16.gguf", "mmproj-F16.gguf")
    assert opened("owner/repo" + suffix) == name
    assert downloads(hub) == {name}


def test_tag_fetches_every_shard(hub):
    metadata, tensors = tiny_model()
    (hub.folder / "Q8_0").mkdir()
    names = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    for index, name in enumerate(names):
        split = {"split.no": index, "split.count": 2}
        write_gguf(hub.folder / name, metadata | split, list(tensors.values())[index::2])
    assert open_model("owner/repo:Q8_0").tensors.keys() == tensors.keys()
    (hub.folder / names[1]).rename(hub.folder / "Q8_0/m-Q5_0-00001-of-00002.gguf")
    with pytest.raises(FileNotFoundError, match=r"lacks a file .*Q5_0-00002-of-00002"):
        open_model("owner/repo:Q5_0")


def test_cached_gguf_opens_with_no_network(hub, disconnect):
    offer_ggufs(hub, "m-Q8_0.gguf")
    assert opened("owner/repo") == "m-Q8_0.gguf"
    offer_ggufs(hub, "m-Q4_K_M.gguf")
    assert opened("owner/repo") == "m-Q4_K_M.gguf"
    disconnect()
    assert (opened("owner/repo"), opened("owner/repo:Q8_0")) == ("m-Q4_K_M.gguf", "m-Q8_0.gguf")
    with pytest.raises(
        ConnectionError, match=r"\Acannot download owner/repo, and it is not in the cache.*\Z"
    ):
        open_model("owner/repo:Q6_K")


def test_hub_that_never_answers(point_at, monkeypatch):
    monkeypatch.setattr(hub_module, "_TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(silent.getsockname()[1])
        with pytest.raises(ConnectionError, match="not in the cache"):
            open_model("owner/repo")


def test_repository_without_the_model(hub):
    with pytest.raises(ValueError, match="no GGUF file; nor has it a safetensors checkpoint"):
        open_model("owner/repo")
    (hub.folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="LoRA adapter"):
        open_model("owner/repo")
    with pytest.raises(ValueError, match="leave out :Q2_K"):
        open_model("owner/repo:Q2_K")
    offer_ggufs(hub, "m-Q8_0.gguf", "m.Q6_K-00001-of-00002.gguf")
    with pytest.raises(ValueError, match="has no Q2_K file; name one of Q6_K, Q8_0 as owner/repo:TYPE"):
        open_model("owner/repo:Q2_K")
    assert downloads(hub) == set()


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((404, "RepoNotFound"), "no such model on the hub"),
        ((403, "GatedRepo"), "is gated"),
        ((500, ""), "HTTP 500"),
    ],
)
def test_refusal_by_the_hub(hub, failure, message):
    hub.failure = failure
    with pytest.raises(OSError, match=rf"\A.*{message}.*\Z"):
        open_model("owner/repo")


def test_local_folder_comes_before_the_hub(hub, tmp_path, monkeypatch):
    (tmp_path / "owner").mkdir()
    write_checkpoint(tmp_path / "owner" / "repo", "qwen2")
    monkeypatch.chdir(tmp_path)
    assert open_model("owner/repo").metadata["general.architecture"] == "qwen2"
    assert hub.requests == []


def test_a_cache_filled_by_another_program_is_completed(hub):
    write_checkpoint(hub.folder)
    change_json(hub.folder / "tokenizer_config.json", chat_template=None)
    (hub.folder / "chat_template.jinja").write_text("{{ messages }}")
    for path in (*hub.folder.glob("*.json"), hub.folder / "model.safetensors"):
        hf_hub_download("owner/repo", path.name)
    hub.failure = 500, ""
    with pytest.warns(UserWarning, match="no chat template, and may be incomplete"):
        open_model("owner/repo")
    hub.failure = 200, ""
    assert open_model("owner/repo").metadata["tokenizer.chat_template"] == "{{ messages }}"


def test_vocab_and_merges_are_fetched(hub):
    described = json.loads((write_checkpoint(hub.folder) / "tokenizer.json").read_text())["model"]
    (hub.folder / "tokenizer.json").unlink()
    (hub.folder / "vocab.json").write_text(json.dumps(described["vocab"]))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in described["merges"]]
    (hub.folder / "merges.txt").write_text("\n".join(merges), "utf-8")
    change_json(hub.folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert open_model("owner/repo").metadata["tokenizer.ggml.merges"] == merges


def test_drafts_and_importance_matrices_are_no_models(hub):
    offer_ggufs(
        hub, "imatrix.gguf", "m.imatrix.gguf", "mtp-Q8_0.gguf", "eagle3-Q8_0.gguf", "long-name-Q8_0.gguf"
    )
    assert opened("owner/repo") == opened("owner/repo:Q8_0") == "long-name-Q8_0.gguf"


def test_a_refused_download_and_a_bad_token_are_named(hub):
    hub.failure = 403, ""
    with pytest.raises(PermissionError, match="refused access"):
        hub_module._download("owner/repo", ["m-Q4_K_M.gguf"])
    hub.failure = 401, ""
    with pytest.raises(FileNotFoundError, match=r"no such model.*HF_TOKEN"):
        open_model("owner/repo")


def test_tekken_and_named_templates_are_fetched(hub):
    (write_checkpoint(hub.folder) / "tokenizer.json").unlink()
    write_tekken(hub.folder)
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    file = open_model("owner/repo")
    assert (file.metadata["tokenizer.ggml.pre"], file.origin()) == ("tekken", "owner/repo")
    assert file.metadata["tokenizer.chat_template.tool_use"] == "tools"


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched(hub):
    for settings, cause in [
        ({"model_type": "mamba"}, "mamba"),
        ({"rope_scaling": {"type": "dynamic"}}, "dynamic"),
    ]:
        write_checkpoint(hub.folder, **settings)
        shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
        with pytest.raises(ValueError, match=f"{cause}' is not supported"):
            open_model("owner/repo")
    assert "config.json" in downloads(hub) and "model.safetensors" not in downloads(hub)
