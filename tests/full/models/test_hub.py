"""Loading from a mock of the Hub, which is pushed to, refuses and fails."""

import hashlib
import http.server
import json
import shutil
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants, errors, file_download
from safetensors.numpy import load_file, save

import fluxlike as fl
from fluxlike.models import from_pretrained, save_pretrained
from tests.helpers import assert_equal

NAME, FIRST, SECOND = "own/tiny", "1" * 40, "2" * 40


class Files(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, (*_, revision, name) = self.server, self.path.split("/")
        if not self.path.startswith(f"/{NAME}/resolve/"):
            return self.send_error(404)
        hub.requests.append((revision, name))
        commit = hub.main if revision == "main" else revision
        body = hub.commits[commit].get(name)
        failure = hub.failures.get(name, hub.failures.get("*"))
        self.send_response(status := failure or (404 if body is None else 200))
        if not failure:
            self.send_header("X-Repo-Commit", commit)
            if body is None:
                self.send_header("X-Error-Code", "EntryNotFound")
        body = body if status == 200 else b""
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            hub.main = SECOND if name == hub.push_after else hub.main
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def published(folder, end):
    """A new model, and its files with the weights in two shards."""
    model = fl.models.llama(vocab=9, dim=8, depth=1, heads=2)
    save_pretrained(folder, model)
    tensors = load_file(folder / "model.safetensors")
    places = {key: "ab"[index % 2] for index, key in enumerate(tensors)}
    return model, {
        "config.json": (folder / "config.json").read_bytes(),
        "generation_config.json": json.dumps({"eos_token_id": end}).encode(),
        "model.safetensors.index.json": json.dumps({"weight_map": places}).encode(),
        **{x: save({key: tensors[key] for key in tensors if places[key] == x}) for x in "ab"},
    }


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as hub:
        hub.models, hub.commits, hub.requests, hub.failures = {}, {}, [], {}
        hub.main, hub.push_after = FIRST, None
        for end, commit in enumerate((FIRST, SECOND), 1):
            hub.models[commit], hub.commits[commit] = published(tmp_path / commit, end)
        address = f"http://127.0.0.1:{hub.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        for module in (constants, file_download):  # early versions keep a copy in the second
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        assert huggingface_hub.hf_hub_url(NAME, "a").startswith(address)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()


@pytest.mark.parametrize("name", ["config.json", "a"])
@pytest.mark.parametrize("load", [from_pretrained, lambda x: fl.models.llama(pretrained=x)])
def test_a_push_in_mid_load_is_seen_only_by_the_next_load(load, name, hub, tmp_path):
    hub.push_after = name
    assert_equal(model := load(NAME), hub.models[FIRST])
    save_pretrained(tmp_path, model)
    assert json.loads((tmp_path / "generation_config.json").read_text()) == {"eos_token_id": 1}
    assert_equal(load(NAME), hub.models[SECOND])
    assert_equal(from_pretrained(NAME, revision=FIRST), hub.models[FIRST])


@pytest.mark.parametrize("status", [401, 403, 429, 503])
def test_cached_shards_load_while_the_hub_fails_and_a_commit_needs_no_request(status, hub):
    from_pretrained(NAME)
    hub.failures, hub.requests = {"*": status}, []
    assert_equal(from_pretrained(NAME, revision=FIRST), hub.models[FIRST])
    assert not hub.requests
    assert_equal(from_pretrained(NAME), hub.models[FIRST])
    assert hub.requests == [("main", "config.json")]


@pytest.mark.parametrize("status", [401, 503])
def test_a_cache_with_no_record_of_absent_files_loads_without_retries(status, hub, tmp_path):
    from_pretrained(NAME)
    shutil.rmtree(tmp_path / "cache/models--own--tiny/.no_exist")
    hub.failures, hub.requests = {"*": status}, []
    assert_equal(from_pretrained(NAME, revision=FIRST), hub.models[FIRST])
    assert len(hub.requests) == len(set(hub.requests))


@pytest.mark.parametrize("name", ["generation_config.json", "adapter_config.json", "b"])
def test_a_file_that_is_refused_in_a_download_is_not_taken_for_absent(name, hub):
    hub.failures = {name: 401}
    with pytest.raises(errors.HfHubHTTPError, match="401"):
        from_pretrained(NAME)


@pytest.mark.parametrize("status", [403, 404])
def test_a_mirror_may_answer_for_absent_files_without_the_hubs_headers(status, hub):
    absent = "adapter_config.json", "generation_config.json", "model.safetensors"
    hub.failures = dict.fromkeys(absent, status)
    for _ in ("downloaded", "cached"):
        assert_equal(from_pretrained(NAME), hub.models[FIRST])


def test_an_adapter_is_found_beside_cached_weights_and_alone(hub):
    hub.commits[FIRST]["adapter_config.json"] = b"{}"
    hub.commits[SECOND] = {"adapter_config.json": b"{}"}
    huggingface_hub.hf_hub_download(NAME, "model.safetensors.index.json")
    for revision in (FIRST, SECOND):
        with pytest.raises(fl.CheckpointError, match="peft adapter"):
            from_pretrained(NAME, revision=revision)


def test_an_adapter_on_the_hub_brings_the_commit_of_its_base(hub, tmp_path):
    model = fl.lora(from_pretrained(NAME, revision=FIRST))
    fl.models.save_adapter(folder := tmp_path / "adapter", model)
    hub.commits[SECOND] = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.main = SECOND
    assert_equal(from_pretrained(NAME), model)
    assert_equal(fl.models.load_adapter(hub.models[FIRST], NAME), model)


def test_a_published_mistake_is_corrected_in_a_copy(hub):
    hub.commits[FIRST]["config.json"] = b'{"model_type": "llama",}'
    with pytest.raises(fl.CheckpointError, match=r"column 23.*snapshot_download\('own/tiny'"):
        from_pretrained(NAME)


def test_a_client_that_is_too_old_is_named(hub, monkeypatch):
    monkeypatch.delattr(errors, "EntryNotFoundError")
    with pytest.raises(ImportError, match=r"huggingface_hub 0\.25 or later"):
        from_pretrained(NAME)
