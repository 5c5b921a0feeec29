"""A hub model that is in the cache opens without waiting for the hub."""

import json
import shutil
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import transformers
from huggingface_hub import constants

import pretrain
from pretrain.errors import UserError
from pretrain.model.config_files import is_cached
from pretrain.model.io.sentence_transformers import read_sentence_files
from pretrain.model.pooling import Pooling, read_pooling, write_pooling
from tests.published import publish

NAME, COMMIT = "someone/model", "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the files of its `folder`, or answers everything with its `status`. The cache has the model in shards."""

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.asked.append(name := self.path.split("/", 5)[-1])
            content = (server.folder / name).read_bytes() if (server.folder / name).is_file() else b""
            self.send_response(server.status or (200 if content else 404))
            headers = {"X-Repo-Commit": COMMIT, "ETag": sha1(content).hexdigest(), "Content-Length": len(content)}
            headers |= {} if content else {"X-Error-Code": "EntryNotFound"}
            for header, value in ({"Content-Length": 0} if server.status else headers).items():
                self.send_header(header, str(value))
            self.end_headers()
            self.wfile.write(content * (self.command == "GET" and not server.status))

        def do_GET(self):
            self.do_HEAD()

        def log_message(self, *_):
            pass

    folder, place = publish(tmp_path / "published"), tmp_path / "hub/models--someone--model"
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    model.save_pretrained(folder, max_shard_size="40KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    shutil.copytree(folder, place / "snapshots" / COMMIT)
    (place / "refs").mkdir()
    (place / "refs/main").write_text(COMMIT)
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.status, server.folder, server.cached = [], None, folder, place / "snapshots" / COMMIT
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        values = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(place.parent)}
        private = {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in (values | {"HF_HUB_OFFLINE": False, **private}).items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()


def test_a_model_is_cached_only_with_all_of_its_shards(hub):
    assert is_cached(NAME)
    shards = set(json.loads((hub.cached / "model.safetensors.index.json").read_text())["weight_map"].values())
    (hub.cached / max(shards)).unlink()
    assert len(shards) > 1 and not is_cached(NAME)


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_cached_model_works_offline_and_when_the_hub_answers_429(hub, is_offline, tmp_path, monkeypatch):
    hub.status = 429
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    (path := tmp_path / "pairs.csv").write_text("query,passage\nname,a list\nvalue,the value\nlist,a name\n")
    scores = [pretrain.finetune(model, test=path, epochs=0).score for model in (NAME, hub.folder)]
    assert scores[0] == scores[1] and hub.asked == ([] if is_offline else ["modules.json"])


def test_the_hub_is_asked_about_a_missing_file_by_one_command_only(hub):
    assert read_sentence_files(NAME) == {} and hub.asked
    hub.asked.clear()
    assert read_sentence_files(NAME) == {} and not hub.asked


def test_a_sentence_model_that_transformers_cached_gets_its_pooling(hub):
    write_pooling(hub.folder, pooling := Pooling("cls", max_length=16), 32, 16)
    assert read_pooling(read_sentence_files(NAME), NAME) == pooling
    hub.status = 429
    hub.asked.clear()
    assert read_pooling(read_sentence_files(NAME), NAME) == pooling and not hub.asked
    (hub.cached / "1_Pooling/config.json").unlink()
    with pytest.raises(UserError, match=r"lacks 1_Pooling/config\.json"):
        read_pooling(read_sentence_files(NAME), NAME)
