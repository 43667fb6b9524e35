"""The hub's real client, against a stand-in for the hub on this machine."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, file_download
from safetensors.torch import load_file, save_file

from cnaps import CNAPs

FIRST, SECOND, MIRRORED = "1" * 40, "2" * 40, "3" * 40
NAME = "lab/net"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        hub.asked.append((self.command, revision, name))
        commit = hub.main if revision == "main" else revision
        if repository == "lab/gated":
            return self.refuse(401, "GatedRepo")
        if repository not in (NAME, "timm/net"):
            return self.refuse(404, "RepoNotFound")
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        if not (hub.commits[commit] / name).is_file():
            return self.refuse(404, "EntryNotFound", commit)
        content = (hub.commits[commit] / name).read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET" and name == hub.cut_short:
            content = content[:0] if "Range" in self.headers else content[:1000]
        return self.wfile.write(content) if self.command == "GET" else None

    do_GET = do_HEAD

    def refuse(self, status, code, commit=None):
        self.send_response(status)
        if not self.server.terse:
            self.send_header("X-Error-Code", code)
            if commit:
                self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, family):
    """It starts with a DINOv2 on its main branch. A `terse` one sends bare errors, as mirrors do."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.commits, server.main, server.asked = {FIRST: family("dinov2")[0]}, FIRST, []
    server.terse, server.cut_short = False, None
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(file_download.time, "sleep", lambda _: None)  # between the client's retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def open_backbone(source):
    return CNAPs(source, "none", "ridge").backbone


@pytest.fixture
def save(tmp_path):
    """Saves a model, and gives a function that loads it and returns its backbone's origin."""

    def saved():
        CNAPs(NAME, "none", "ridge").save(file := tmp_path / "saved.safetensors")
        return lambda **options: CNAPs.load(file, **options).backbone.origin

    return saved


def empty_cache():
    shutil.rmtree(constants.HF_HUB_CACHE)


def commit_other_weights(hub, tmp_path):
    folder = shutil.copytree(hub.commits[FIRST], tmp_path / "second")
    weights = {name: value + 1 for name, value in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    hub.commits[SECOND], hub.main = folder, SECOND


def test_a_later_commit_changes_nothing_for_a_saved_file(hub, save, tmp_path):
    reopen = save()
    commit_other_weights(hub, tmp_path)
    empty_cache()
    assert open_backbone(NAME).origin.revision == SECOND
    assert reopen().revision == FIRST
    hub.asked.clear()
    assert reopen().revision == FIRST and not hub.asked


@pytest.mark.parametrize("terse", [False, True])
def test_a_mirror_with_only_the_main_branch(hub, save, terse):
    reopen = save()
    empty_cache()
    hub.commits, hub.main, hub.terse, hub.asked = {MIRRORED: hub.commits[FIRST]}, MIRRORED, terse, []
    assert reopen().revision == FIRST
    assert hub.asked[0] == ("HEAD", FIRST, "config.json")
    hub.asked.clear()
    reopen()
    assert not hub.asked


def test_other_weights_are_refused(hub, save, tmp_path):
    reopen = save()
    commit_other_weights(hub, tmp_path)
    del hub.commits[FIRST]
    empty_cache()
    with pytest.raises(ValueError, match="weights differ from those of lab/net"):
        reopen()


def test_a_file_without_a_revision_looks_past_a_stale_cache(hub, tmp_path):
    open_backbone(NAME)
    commit_other_weights(hub, tmp_path)
    CNAPs(hub.commits[SECOND], "none", "ridge").save(file := tmp_path / "saved.safetensors")
    assert CNAPs.load(file, backbone=NAME).backbone.origin.revision == SECOND


def test_offline(hub, save, monkeypatch):
    reopen = save()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    assert reopen() == open_backbone(NAME).origin
    empty_cache()
    with pytest.raises(OSError, match="not in the cache, and HF_HUB_OFFLINE"):
        reopen()
    assert not hub.asked


def test_a_cache_without_the_preprocessing_serves_saved_files_only(hub, save, tmp_path, monkeypatch):
    hub.commits[FIRST] = shutil.copytree(hub.commits[FIRST], tmp_path / "copy")
    (hub.commits[FIRST] / "preprocessor_config.json").write_text('{"image_mean": 0.25}')
    reopen = save()
    next(Path(constants.HF_HUB_CACHE).rglob("preprocessor_config.json")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert reopen().revision == FIRST
    with pytest.raises(OSError, match="preprocessor_config.json is not in the cache"):
        open_backbone(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert open_backbone(NAME).preprocessing.mean == (0.25,) * 3


@pytest.mark.parametrize(
    ("name", "terse", "message"),
    [
        ("lab/gated", False, "gated, so accept its terms"),
        ("lab/absent", False, "no such repository"),
        ("lab/absent", True, "no such repository"),
        ("absent", False, "one of timm's, such as resnet18.a1_in1k"),
        ("lab/no good", False, "can't get the pretrained weights"),
    ],
)
def test_repositories_that_are_out_of_reach(hub, name, terse, message):
    hub.terse = terse
    with pytest.raises(OSError, match=message):
        open_backbone(name)


def test_a_bare_name_is_one_of_timms(hub, tiny_resnet):
    hub.commits[FIRST], state = tiny_resnet, torch.get_rng_state()
    assert open_backbone("net").origin.sha256 == open_backbone(tiny_resnet).origin.sha256
    assert torch.equal(torch.get_rng_state(), state)


def test_an_interrupted_download_leaves_nothing_that_is_used(hub):
    hub.cut_short = "model.safetensors"
    with pytest.raises(OSError, match="download of model.safetensors failed"):
        open_backbone(NAME)
    hub.cut_short = None
    assert open_backbone(NAME).origin.sha256 == open_backbone(hub.commits[FIRST]).origin.sha256


@pytest.mark.parametrize("form", ["sharded", "pickled"])
def test_weights_in_other_forms(hub, save, family, tmp_path, form):
    (whole, net), folder = family("vit"), tmp_path / form
    net.save_pretrained(folder, max_shard_size="20KB")
    shards = sorted(folder.glob("model-*"))
    if form == "pickled":
        (folder / "model.safetensors.index.json").unlink()
        torch.save(load_file(whole / "model.safetensors"), folder / "pytorch_model.bin")
    hub.commits[FIRST], images = folder, torch.ones(1, 3, 32, 32)
    backbone, reopen = open_backbone(NAME), save()
    torch.testing.assert_close(backbone(images), open_backbone(whole)(images))
    hub.asked.clear()
    assert reopen() == backbone.origin and not hub.asked
    reopen(backbone=folder)
    if form == "sharded":
        shards[-1].write_bytes(shards[-1].read_bytes()[:-4] + bytes(4))
        with pytest.raises(ValueError, match="weights differ"):
            reopen(backbone=folder)
        shards[-1].unlink()
        empty_cache()
        for source in (folder, NAME):
            with pytest.raises(OSError, match=f"lacks its shard {shards[-1].name}"):
                open_backbone(source)


def test_the_tokenizer_is_fetched_when_first_needed(hub, family, monkeypatch):
    hub.commits[FIRST] = family("clip")[0]
    backbone = open_backbone(NAME)
    assert not any("tokenizer" in name for _, _, name in hub.asked)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="need the tokenizer of lab/net.*HF_HUB_OFFLINE"):
        backbone.embed_text(["cat"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    vector = backbone.embed_text(["cat"])
    hub.asked.clear()
    torch.testing.assert_close(open_backbone(NAME).embed_text(["cat"]), vector)
    assert not hub.asked
