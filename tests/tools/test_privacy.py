"""No credential is in a message, and no local path in a folder that is published. A card has the whole lineage."""

import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import transformers
import yaml

from pretrain.errors import UserError
from pretrain.privacy import public_name, without_secrets
from pretrain.store.lineage import Ancestor, lineage_of, write_lineage
from pretrain.store.locate import find_source
from tests.helpers import ROOT, cli, hub_model, launch
from tests.published import TEXT, TINY_BERT, publish

PASSWORD = "c0rrect-h0rse"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://me:pw@host:5000/api failed", "at https://***@host:5000/api failed"),
        ("https://ghp_abc@host/x", "https://***@host/x"),
        ("'postgresql+psycopg2://me:p/w@r#d@db/runs'", "'postgresql+psycopg2://***@db/runs'"),
        ("/home/me/s3:/id:key@bucket/a.txt", "/home/me/s3:/***@bucket/a.txt"),
        ("https://host/a?X-Amz-Signature=abc&v=2&api_key=def", "https://host/a?X-Amz-Signature=***&v=2&api_key=***"),
        ("mssql:///?odbc_connect=UID%3Dme%3BPWD%3Dabc", "mssql:///?odbc_connect=UID%3Dme%3BPWD%3D***"),
        *((each, each) for each in ("hf://datasets/me/text@main", "me@host", "run@step-00000002", "C:/a/b@c.txt")),
    ],
)
def test_a_urls_credentials_are_hidden(text, shown):
    assert without_secrets(text) == shown


@pytest.mark.parametrize(
    ("name", "value", "text", "shown"),
    [
        ("HF_TOKEN", "hf_abc123\r", r"Illegal header b'Bearer hf_abc123\r'", r"Illegal header b'Bearer ***\r'"),
        ("WANDB_API_KEY", "0123456789", "bad key 0123456789", "bad key ***"),
        ("HTTPS_PROXY", "http://me:Secret1/x@proxy", "Invalid port: 'Secret1'", "Invalid port: '***'"),
        ("MLFLOW_TRACKING_URI", "http://me:two words@host", "http://me:two words@host/a", "http://***@host/a"),
        ("DATABASE", "mysql://mlflow:mlflow@db", "mlflow at mysql://mlflow:mlflow@db", "mlflow at mysql://***@db"),
        ("TOKENIZERS_PARALLELISM", "False1", "False1", "False1"),
    ],
)
def test_the_environments_credentials_are_hidden_anywhere(name, value, text, shown, monkeypatch):
    monkeypatch.setenv(name, value)
    assert without_secrets(text) == shown


@pytest.mark.parametrize("flag", ["--data", "--init-from", "--tokenizer", "--config"])
def test_a_refusal_does_not_repeat_a_password(flag, tmp_path):
    with pytest.raises(UserError) as refusal:
        cli(flag, f"https://me:{PASSWORD}@127.0.0.1/text.txt", "--output-dir", tmp_path / "run")
    assert "127.0.0.1" in str(refusal.value) and PASSWORD not in str(refusal.value)


def test_a_hub_that_fails_is_named_without_its_password(tmp_path):
    codes = iter([503, 503])  # it logs its retries

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(next(codes, 403))

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{hub.server_port}"
        env = {"HF_ENDPOINT": f"http://me:{PASSWORD}@{address}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        output = launch("-m", "pretrain", "export", "me/model", "--output-dir", tmp_path / "new", env=env, code=2)
        hub.shutdown()
    assert address in output and PASSWORD not in output


def card_of(model, folder, *flags):
    cli("export", model, "--output-dir", folder, *flags)
    card = (folder / "README.md").read_text()
    return card, yaml.safe_load(card.split("---")[1])


def files_with_paths(folder, *more):
    private = [str(each).encode() for each in (ROOT, sys.prefix, *more)]
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path.name for path in files if any(each in path.read_bytes() for each in private)]


@pytest.mark.parametrize(("family", "format"), [("bert", "hf"), ("bert", "onnx"), ("albert", "hf")])
def test_an_export_has_no_path_of_its_source(family, format, tmp_path, monkeypatch):
    if format == "onnx":
        pytest.importorskip("onnxruntime")
    source = publish(tmp_path / "private" / "m", "bert" if family == "bert" else "roberta")
    if family == "albert":  # a stock module, whose config.json is kept as it is
        values = {"vocab_size": 450, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
        transformers.AlbertForMaskedLM(transformers.AlbertConfig(**values)).save_pretrained(source)
    config = json.loads((source / "config.json").read_text()) | {"_name_or_path": str(source)}
    (source / "config.json").write_text(json.dumps(config))
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    card, header = card_of("../private/m", here / "new", "--format", format)
    assert "It derives from `m`." in card and "base_model" not in header
    assert files_with_paths(here / "new", tmp_path, "private") == []


def test_a_card_names_every_model_back_to_the_hubs_though_they_are_gone(tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    rows = "".join(f"film {n} is {'good' if n % 2 else 'bad'}\t{n % 2}\n" for n in range(20))
    (table := tmp_path / "rows.tsv").write_text(f"text\tlabel\n{rows}")
    flags = ["--data", text, "--max-steps", 1, "--global-batch-size", 2, "--eval-samples", 2, "--device", "cpu"]
    cli(*flags, "--init-from", hub_model(TINY_BERT), "--output-dir", tmp_path / "law")
    cli("export", tmp_path / "law", "--output-dir", tmp_path / "law-1.0")
    cli(*flags, "--init-from", tmp_path / "law", "--output-dir", tmp_path / "tax")
    shutil.rmtree(tmp_path / "law")
    tuning = ["--train", table, "--test", table, "--epochs", 1, "--device", "cpu"]
    cli("finetune", tmp_path / "tax", *tuning, "--output-dir", tmp_path / "topics")
    for model, parents in [("tax", ["law"]), ("topics", ["tax", "law"]), ("law-1.0", [])]:
        card, header = card_of(tmp_path / model, tmp_path / "new" / model)
        assert header["base_model"] == TINY_BERT
        assert f"It derives from {', which derives from '.join(f'`{each}`' for each in [*parents, TINY_BERT])}." in card
    for folder in ("new", "topics", "tax/model", "tax/tensorboard"):
        assert files_with_paths(tmp_path / folder, tmp_path) == []


def test_the_lineage_of_an_older_run_is_traced_through_its_parents(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/v2-init-from", tmp_path / "stored")
    first = find_source(str(stored / "parent"))
    write_lineage(publish(tmp_path / "exported"), (Ancestor(TINY_BERT, on_hub=True),))
    for parent, expected in [
        (stored / "parent", [("parent", False)]),
        (stored / "parent/checkpoints/step-00000012", [("parent@step-00000012", False)]),
        (tmp_path / "exported", [("exported", False), (TINY_BERT, True)]),
        (tmp_path / "deleted", [("deleted", False)]),
        ("bert-base-uncased", [("bert-base-uncased", True)]),
    ]:
        record = first.record | {"settings": first.record["settings"] | {"init_from": str(parent)}}
        assert list(lineage_of(first._replace(record=record))) == expected


def test_a_folder_in_the_hubs_cache_has_its_models_name():
    assert public_name(f"/home/me/.cache/huggingface/hub/models--me--bert-1/snapshots/{'a1' * 20}") == "me/bert-1"
