"""Models that come without a masked-word head, sentence-transformers folders among them."""

import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pretrain.errors import UserError
from pretrain.model.io.sentence_transformers import read_sentence_files
from tests.helpers import cli, hub_model, weights
from tests.published import TEXT, publish

SHORT = ["--max-seq-length", 32, "--global-batch-size", 4, "--eval-samples", 16, "--max-steps", 2, "--device", "cpu"]
SENTENCES = ["A name is bound to an object.", "It is."]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT)
    return path


def test_a_new_head_is_fitted_with_the_body_frozen_and_before_is_taken_after_that(text, tmp_path):
    source = publish(tmp_path / "source", kind="AutoModel")

    def before(steps):
        flags = ["--data", text, *SHORT, "--learning-rate", 0, "--head-steps", steps]
        cli("--init-from", source, *flags, "--output-dir", tmp_path / str(steps))
        return json.loads((tmp_path / str(steps) / "status.json").read_text())["eval_before"]["eval_mlm_loss"]

    assert before(60) < before(0) - 0.1
    body, after = load_file(source / "model.safetensors"), load_file(tmp_path / "60/model/model.safetensors")
    assert all(torch.equal(after[f"bert.{name}"], tensor) for name, tensor in body.items())


def test_a_sentence_model_comes_out_as_one_through_a_resume_and_an_export(text, tmp_path, caplog):
    library = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    encoder = modules.Transformer(str(publish(tmp_path / "body", kind="AutoModel")), max_seq_length=20)
    parts = [encoder, modules.Pooling(32, "cls"), modules.Dense(32, 8), modules.Normalize()]
    original = library.SentenceTransformer(modules=parts, prompts={"query": "query: "}, device="cpu")
    original.save(str(tmp_path / "source"), create_model_card=False)
    run = tmp_path / "run"
    flags = ["--init-from", tmp_path / "source", "--data", text, *SHORT, "--learning-rate=0", "--head-steps=3"]
    cli(*flags, "--objective=mlm", "--stop-at-step", 1, "--output-dir", run)
    assert "Masked training alone can make" in caplog.text and "finetune --task search" in caplog.text
    (tmp_path / "source").rename(tmp_path / "moved")
    cli(*flags, "--output-dir", run)
    cli("export", run, "--step", 1, "--output-dir", tmp_path / "export/model")
    assert weights(tmp_path / "export") == weights(run)
    texts = [*SENTENCES, TEXT[:500]]
    for folder in (run / "model", tmp_path / "export/model"):
        found = library.SentenceTransformer(str(folder), device="cpu").encode(texts, prompt_name="query")
        np.testing.assert_allclose(found, original.encode(texts, prompt_name="query"), atol=1e-6)


def test_only_a_mirrors_404_means_that_a_model_has_no_pooling(tmp_path, monkeypatch):
    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404 if "plain" in self.path else 400)

    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **options))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        assert read_sentence_files("someone/plain") == {}
        with pytest.raises(UserError, match="cannot load the model someone/broken"):
            read_sentence_files("someone/broken")
        server.shutdown()


@pytest.mark.long
def test_adapted_minilm_gives_vectors_of_length_1(text, tmp_path):
    library, name = pytest.importorskip("sentence_transformers"), hub_model("sentence-transformers/all-MiniLM-L6-v2")
    cli("--init-from", name, "--data", text, *SHORT, "--max-steps", 5, "--head-steps", 20, "--output-dir", tmp_path)
    before, after = (library.SentenceTransformer(each, device="cpu") for each in (name, str(tmp_path / "model")))
    vectors = after.encode(SENTENCES)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5) and after.max_seq_length == 256
    assert all(0.8 < cosine < 1 - 1e-5 for cosine in (vectors * before.encode(SENTENCES)).sum(1))
