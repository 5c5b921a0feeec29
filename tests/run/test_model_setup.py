"""What a run starts from: every setting is applied or refused, and a resume needs only its checkpoint and its data."""

import json
import logging
import resource
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pretrain.errors import UserError
from pretrain.model import Inputs, Ops, build_model, parse_config
from pretrain.model.families.bert.config import BertConfig
from pretrain.model.init.weight_init import init_as_published
from pretrain.model.io.huggingface import save_stock
from tests.helpers import SMALL_MODEL, cli, launch, padded, random_batch, weights
from tests.published import publish

SHORT = ["--max-seq-length", 32, "--global-batch-size", 4, "--eval-samples", 8, "--max-steps", 4, "--device", "cpu"]
MODERN = SMALL_MODEL | {"model_type": "modernbert"}


def write(path, values):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(values))
    return path


def saved(run, name="config.json"):
    return json.loads((run / "model" / name).read_text())


@pytest.fixture(scope="module")
def modern(tmp_path_factory):
    run = tmp_path_factory.mktemp("modern")
    cli("--model", write(run / "model.json", MODERN), "--vocab-size", 400, *SHORT, "--output-dir", run / "run")
    return run / "run"


@pytest.mark.parametrize(
    "change",
    [
        {"global_rope_theta": 500.0},
        {"local_attention": 8, "mlp_dropout": 0.2, "norm_eps": 1e-3},
        {"vocab_size": 448, "max_position_embeddings": 9000},
        {"hidden_activation": "relu"},  # which moves it to its stock module
    ],
)
def test_what_model_says_is_applied_to_init_from(modern, change, tmp_path):
    flags = ["--init-from", modern, "--model", write(tmp_path / "c.json", MODERN | change), *SHORT, "--learning-rate=0"]
    for more in (["--stop-at-step", 2], []):
        cli(*flags, *more, "--output-dir", tmp_path / "run")
    assert saved(tmp_path / "run").items() >= change.items()
    before, after = (load_file(run / "model/model.safetensors") for run in (modern, tmp_path / "run"))
    assert all(torch.equal(after[name][: len(tensor)], tensor) for name, tensor in before.items())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_attention_heads": 4}, r"\(num_attention_heads\): drop one, or add --resize"),
        ({"model_type": "bert"}, "one is a bert model and the other a modernbert model"),
        ({"vocab_size": 300}, "the model's vocab_size is 300"),
        ({"mlp_bias": True}, r"it makes model.layers.0.mlp.Wi.bias \[96\], not absent"),
    ],
)
def test_what_cannot_be_applied_is_refused(modern, change, message, tmp_path):
    config = write(tmp_path / "c.json", MODERN | change)
    with pytest.raises(UserError, match=message):
        cli("--init-from", modern, "--model", config, *SHORT, "--output-dir", tmp_path / "run")


@pytest.mark.parametrize("given", [{}, {"bos_token_id": 0, "eos_token_id": 2}])
def test_robertas_token_ids_follow_its_tokenizer(given, tmp_path, monkeypatch):
    """Its run begins as the first release's did, which kept the ids of --model."""
    model = write(tmp_path / "c.json", SMALL_MODEL | {"model_type": "roberta"} | given)
    flags = ["--model", model, "--vocab-size", 400, *SHORT, "--output-dir", tmp_path / "run"]
    with monkeypatch.context() as patch:
        patch.delattr(BertConfig, "with_tokens")
        cli(*flags, "--stop-at-step", 2)
    cli(*flags)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "run/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert [config.bos_token_id, config.eos_token_id] == tokenizer("")["input_ids"] != [0, 2]


def test_muon_leaves_an_untied_decoder_to_adam(tmp_path):
    model = write(tmp_path / "c.json", SMALL_MODEL | {"tie_word_embeddings": False})
    cli("--model", model, "--vocab-size", 400, *SHORT, "--optimizer", "muon", "--output-dir", tmp_path / "run")
    moments = load_file(tmp_path / "run/checkpoints/step-00000004/optimizer.safetensors")
    squared = {
        name.split(".")[-2]
        for name, each in moments.items()
        if name.startswith("moment2/") and each.ndim == 2 and each.any()
    }
    assert "decoder" in squared and "query" not in squared


def test_the_rotary_bases_have_flags(modern, tmp_path):
    flags = ["--init-from", modern, *SHORT, "--output-dir", tmp_path]
    cli(*flags, "--global-rope-theta", 1e6, "--local-rope-theta", 50, "--stop-at-step", 2)
    with pytest.raises(UserError, match=r"--global-rope-theta 1000000\.0, not 7"):
        cli(*flags, "--global-rope-theta", 7)
    cli("--config", tmp_path / "config.yaml")
    assert (saved(tmp_path)["global_rope_theta"], saved(tmp_path)["local_rope_theta"]) == (1e6, 50)


@torch.no_grad()
def test_a_live_models_rotary_bases_change_and_are_saved(tmp_path):
    config = parse_config(MODERN | {"vocab_size": 50, "initializer_range": 0.5}).with_tokens(0, 1, 2)
    init_as_published(model := build_model(config).eval(), 0)
    batch, place = random_batch([90], 50, pairs=False), model.rotations.data_ptr()
    inputs = Inputs.of(batch, torch.device("cpu"))
    before = model(inputs, Ops())
    model.set_rope_theta(20, 7)
    save_stock(model, tmp_path)
    expected = transformers.AutoModel.from_pretrained(tmp_path)(padded(batch)["input_ids"])[0][0, inputs.read]
    torch.testing.assert_close(model(inputs, Ops()), expected, atol=1e-4, rtol=0)
    assert (before - expected).abs().max() > 0.1 and model.rotations.data_ptr() == place


def test_the_rotary_table_is_exact_and_owes_nothing_to_torchs_cosine(monkeypatch):
    for owner, name in [(torch, "cos"), (torch, "sin"), (torch.Tensor, "cos"), (torch.Tensor, "sin")]:
        monkeypatch.setattr(owner, name, None)
    init_as_published(model := build_model(parse_config(MODERN | {"vocab_size": 50})), 0)
    assert model(Inputs.of(random_batch([9], 50), torch.device("cpu")), Ops()).isfinite().all()
    assert model.rotations[0, :, 8191, 0].tolist() == np.float32([np.cos(8191), np.sin(8191)]).tolist()


def test_a_weight_that_is_not_finite_is_refused_with_the_cause(tmp_path):
    path = publish(tmp_path / "source") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["bert.encoder.layer.1.output.dense.weight"][3, 4] = torch.nan
    save_file(tensors, path)
    with pytest.raises(UserError, match=r"not finite \(NaN or infinite\), such as bert.encoder.layer.1.output.dense"):
        cli("--init-from", path.parent, *SHORT, "--output-dir", tmp_path / "run")
    assert not (tmp_path / "run/model").exists()


def test_a_run_that_is_continued_keeps_its_objective(small, tmp_path):
    def objective(name, *flags):
        cli("--init-from", tmp_path / "first", *SHORT, *flags, "--output-dir", tmp_path / name)
        return json.loads(next((tmp_path / name).glob("*/*/checkpoint.json")).read_text())["settings"]["objective"]

    cli(*small, "--objective", "mlm", "--max-steps", 2, "--output-dir", tmp_path / "first")
    assert objective("own", "--stop-at-step", 2) == objective("own") == "mlm"
    assert objective("asked", "--objective", "mlm+nsp") == "mlm+nsp"
    shutil.rmtree(tmp_path / "first/checkpoints")
    assert objective("cleared") == "mlm"


def test_a_folder_with_googles_bert_config_loads(tmp_path):
    source = publish(tmp_path / "source", kind="AutoModelForPreTraining")
    values = json.loads((source / "config.json").read_text())
    (source / "config.json").unlink()
    google = {name: values[name] for name in [*SMALL_MODEL, "vocab_size", "max_position_embeddings", "hidden_act"]}
    (source / "bert_config.json").write_text(json.dumps(google), encoding="utf-8-sig")
    cli("--init-from", source, "--model", source, *SHORT, "--learning-rate", 0, "--output-dir", tmp_path / "run")
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "run/model"))
    torch.testing.assert_close(after, before, atol=0, rtol=0)


@pytest.mark.parametrize("how", ["the same command", "its config from elsewhere"])
def test_a_resume_needs_neither_the_model_folder_nor_the_tokenizer(how, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "shape/config.json", SMALL_MODEL)
    publish(tmp_path / "words")
    flags = ["--model", "shape", "--tokenizer", "words", *SHORT, "--cache-dir", tmp_path / "cache", "--output-dir"]
    cli(*flags, "whole")
    cli(*flags, "broken", "--stop-at-step", 2)
    for name in ("words", "cache"):
        shutil.rmtree(name)
    if how == "the same command":
        shutil.rmtree("shape")
        cli(*flags, "broken")
    else:
        monkeypatch.chdir(tmp_path / "whole")
        cli("--config", tmp_path / "broken/config.yaml")
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


def test_a_model_or_a_tokenizer_that_is_another_is_refused(tmp_path):
    config, words = write(tmp_path / "c.json", SMALL_MODEL), publish(tmp_path / "words")
    flags = ["--model", config, "--tokenizer", words, *SHORT, "--output-dir", tmp_path / "run"]
    cli(*flags, "--stop-at-step", 2)
    with pytest.raises(UserError, match="no such file"):
        cli(*flags, "--tokenizer", tmp_path / "other")
    with pytest.raises(UserError, match="neither a preset"):
        cli(*flags, "--model", tmp_path / "other.json")
    write(config, SMALL_MODEL | {"layer_norm_eps": 0.1})
    with pytest.raises(UserError, match=r"another --model \(layer_norm_eps"):
        cli(*flags)
    write(config, SMALL_MODEL)
    with pytest.raises(UserError, match=r"another tokenizer \(--tokenizer"):
        cli(*flags, "--tokenizer", publish(tmp_path / "other", "roberta"))
    publish(words, "roberta")  # the run has its own copy
    cli(*flags)
    assert "[MASK]" in (tmp_path / "run" / "model" / "vocab.txt").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(SMALL_MODEL | {"vocab_size": 10**9}), "vocab_size: should be less than or equal to 4194304"),
        (json.dumps(SMALL_MODEL | {"num_hidden_layers": 10**6}), "layers: should be less than or equal to 256"),
        ('{"a":' * 100_000 + "1" + "}" * 100_000, "is nested too deeply"),
        (json.dumps(SMALL_MODEL | {"layer_norm_eps": float("nan")}), "layer_norm_eps: should be a finite number"),
    ],
    ids=["words", "layers", "nested", "nan"],
)
@pytest.mark.parametrize("flag", ["--model", "--init-from"])
def test_a_config_past_a_stated_limit_is_refused(text, message, flag, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=message):
        cli(flag, tmp_path, "--output-dir", tmp_path / "run")


@pytest.mark.parametrize("command", [[], ["check"]])
def test_a_model_too_large_for_the_memory_is_refused_before_its_data_is_read(command, tmp_path):
    shape = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 16384}
    flags = ["--model", write(tmp_path / "c.json", shape), "--device=cpu", "--output-dir", tmp_path / "run"]
    cap = lambda: resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))  # noqa: E731
    output = launch("-m", "pretrain", *command, *flags, "--cache-dir", tmp_path / "cache", code=None, preexec_fn=cap)
    assert "6,480M parameters: the weights and the optimizer alone need" in output and "Traceback" not in output
    assert not (tmp_path / "cache/tokenizers").exists()


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        (["--resize", "--model", MODERN], "--resize has no effect"),
        (["--model", MODERN | {"hiden_dropout": 0.3, "use_cache": True}], "no effect on ModernBERT: hiden_dropout\n"),
    ],
)
def test_a_setting_without_effect_gets_a_warning(modern, flags, warning, tmp_path, caplog):
    flags = [write(tmp_path / "c.json", each) if isinstance(each, dict) else each for each in flags]
    cli("--init-from", modern, *flags, *SHORT, "--output-dir", tmp_path / "run")
    assert warning in caplog.text
    assert sum(each.levelno == logging.WARNING and "effect" in each.getMessage() for each in caplog.records) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--weight-init", "corpus"], "--weight-init has no effect when the weights come from --init-from"),
        (["--model", MODERN | {"global_attn_every_n_layers": 1}, "--local-rope-theta", 9], "no local layer"),
    ],
)
def test_a_flag_that_this_model_cannot_use_is_refused(modern, flags, message, tmp_path):
    flags = [write(tmp_path / "c.json", each) if isinstance(each, dict) else each for each in flags]
    with pytest.raises(UserError, match=message):
        cli("--init-from", modern, *flags, *SHORT, "--output-dir", tmp_path / "run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--new-tokenizer"], "--new-tokenizer needs --init-from"),
        (["--resize", "--model", "mini"], "--resize needs --init-from"),
        (["--head-steps", 3], "--head-steps has no effect without --init-from"),
        (["--global-rope-theta", 5], "are for ModernBERT"),
        (["--max-positions", 64], "beyond the model's 64 positions"),
        (["--init-from", "any", "--new-tokenizer", "--extend-vocab", 3], "not both"),
    ],
)
def test_flags_that_cannot_be_met_are_refused(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        cli(*flags, "--output-dir", tmp_path)
