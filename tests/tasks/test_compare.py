"""The `compare` command."""

import json
import random
import shutil
import subprocess

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pretrain.commands.compare import kept
from pretrain.errors import UserError
from pretrain.tasks.fine_tuner import FineTuner
from tests.helpers import SLOW_IF_SIMULATED, cli, hub_model, launch, shared
from tests.published import TINY_BERT, printed, publish
from tests.tasks.test_finetune import WORDS, examples, task


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One that can learn the task, and one that cannot tell its three words apart."""
    folder = tmp_path_factory.mktemp("models")
    able = publish(folder / "able", initializer_range=0.05)
    blind = shutil.copytree(able, folder / "blind")
    weights, ids = load_file(able / "model.safetensors"), transformers.AutoTokenizer.from_pretrained(able).vocab
    weights["bert.embeddings.word_embeddings.weight"][[ids[word] for word in WORDS]] = 0
    weights["bert.embeddings.position_embeddings.weight"] *= 1e4
    save_file(weights, blind / "model.safetensors", {"format": "pt"})
    return able, blind


@pytest.fixture
def fits(monkeypatch, tmp_path):
    """The rate and seed of each fine-tune that is really done, with a cache of its own."""
    monkeypatch.setenv("PRETRAIN_CACHE_DIR", str(tmp_path / "cache"))
    done, fit = [], FineTuner.fit
    monkeypatch.setattr(FineTuner, "fit", lambda self, *trial: (fit(self, *trial), done.append(trial))[0])
    return done


def test_each_model_is_judged_against_the_first(models, tmp_path, capsys, caplog):
    caplog.set_level("INFO")
    (able, blind), flags = models, [*task(tmp_path), "--epochs", 10]
    outputs = ["--output-dir", tmp_path / "out", "--predictions", tmp_path / "answers.jsonl"]
    twin = shutil.copytree(able, tmp_path / "twin")
    weights = load_file(twin / "model.safetensors")
    weights["bert.embeddings.position_embeddings.weight"][-1] += 1  # which no example is long enough to use
    save_file(weights, twin / "model.safetensors", {"format": "pt"})
    result = printed(capsys, "compare", able, blind, twin, *flags, *outputs)
    first, worse, same = result["models"]
    assert [each["model"] for each in result["models"]] == list(map(str, (able, blind, twin)))
    assert "verdict" not in first and (worse["verdict"], same["verdict"]) == ("worse", "unclear")
    assert worse["difference"] == pytest.approx(worse["mean"] - first["mean"], abs=1e-5) and same["difference"] == 0
    assert worse["difference_interval"][0] < worse["difference"] < worse["difference_interval"][1] < 0
    assert 0 <= worse["interval"][0] < worse["mean"] < worse["interval"][1] <= 1
    assert f"{worse['difference']:+.4f}" in caplog.text and (tmp_path / "out" / "comparison.png").stat().st_size > 9999
    assert json.loads((tmp_path / "out" / "comparison.json").read_text())["models"] == result["models"]

    rows = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    right = [row["label"] == row["prediction"] for row in rows if (row["model"], row["seed"]) == (str(blind), 2)]
    assert worse["scores"][2] == pytest.approx(sum(right) / 41, abs=1e-6)
    assert worse["scores"][2] == printed(capsys, "finetune", blind, *flags, "--seed", 2)["accuracy"]

    # Another comparison in the same folder replaces nothing.
    turned = printed(capsys, "compare", blind, able, *flags, *outputs[:2])
    assert turned["models"][1]["verdict"] == "better" and turned["plot"].endswith("comparison-2.png")
    assert printed(capsys, "compare", able, blind, twin, *flags, *outputs[:2]) == result
    alone = printed(capsys, "compare", blind, able, *flags, *outputs[:2], "--seeds", 1)
    assert alone["models"][1]["verdict"] == "unclear" and "one seed cannot show" in caplog.text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, SLOW_IF_SIMULATED])])
def test_the_lower_error_is_the_better(models, device, tmp_path, capsys):
    flags = [*task(tmp_path, label=lambda kind: kind + 0.5), "--epochs", 10, "--metric", "rmse", "--device", device]
    second = printed(capsys, "compare", *models[::-1], *flags)["models"][1]
    assert second["difference"] < 0 and second["verdict"] == "better"


def test_rates_are_chosen_without_the_test(models, tmp_path, capsys):
    flags = ["compare", *models, *task(tmp_path)[:4], "--epochs", 5, "--seeds", 1]
    honest = printed(capsys, *flags)
    assert (honest["train_examples"], honest["dev_examples"]) == (128, 32)
    for model in honest["models"]:
        tried = {each["learning_rate"]: each["dev"] for each in model["tuning"][0]}
        assert tried.keys() >= {3e-4, 6e-4, 1.2e-3} and tried[model["learning_rates"][0]] == max(tried.values())
    wrong = examples(41, "test", lambda kind: WORDS[kind - 1])
    (tmp_path / "test.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in wrong))
    misled = printed(capsys, *flags)["models"]
    assert [each["tuning"] for each in misled] == [each["tuning"] for each in honest["models"]]
    assert misled[0]["mean"] != honest["models"][0]["mean"]


def test_it_resumes_and_never_takes_a_stale_result(models, fits, tmp_path, capsys, monkeypatch):
    copy = shutil.copytree(models[1], tmp_path / "copy")
    flags = [*task(tmp_path), "--epochs", 0.4, "--seeds", 2]

    def done_anew(*more, second=copy):
        fits.clear()
        return printed(capsys, "compare", models[0], second, *flags, *more), len(fits)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fit = FineTuner.fit
        patch.setattr(FineTuner, "fit", lambda *trial: fit(*trial) if len(fits) < 3 else _interrupt())
        done_anew()
    result, count = done_anew()
    assert (
        count == 1
        and done_anew() == (result, 0)
        and done_anew("--cache-dir", tmp_path / "new")[0]["models"] == result["models"]
    )
    assert done_anew(second=models[1])[1] == 0 and done_anew("--seeds", 3)[1] == 2
    for change in ("--epochs 0.2", "--dropout 0", "--weight-decay 0", "--max-seq-length 9", "--learning-rate 1e-3"):
        assert done_anew(*change.split())[1] == 4

    weights = load_file(copy / "model.safetensors")
    weights["bert.encoder.layer.1.output.dense.bias"][0] += 1e-3
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    assert done_anew()[1] == 2
    for name in ("train.jsonl", "test.jsonl"):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace('"the ', '"and ', 1))
        assert done_anew()[1] == 4
    monkeypatch.setattr(kept, "_CODE", "another commit of the same version")
    assert done_anew()[1] == 4
    for path in (tmp_path / "cache" / "finetunes").iterdir():
        path.write_bytes(path.read_bytes()[: random.Random(path.name).randrange(200)])
    assert done_anew()[1] == 4


@pytest.mark.parametrize("name", ["heads.py", "kernels/matmul.c"])
def test_any_change_to_the_code_makes_kept_answers_stale(name, tmp_path):
    (tmp_path / "kernels").mkdir()
    found = set()
    for content in "ab":
        (tmp_path / name).write_text(content)
        found.add(kept._code_in(tmp_path))
    assert len(found) == 2


def _interrupt():
    raise KeyboardInterrupt


def test_bad_input_is_refused_before_any_fine_tune(models, fits, tmp_path):
    for arguments, message in [
        (models[:1], "at least two"),
        ([*models, shutil.copytree(models[0], tmp_path / "copy")], "copy is the same model as the baseline"),
        ([*models, tmp_path], "holds no config.json"),
        ([*models, "--output-dir", tmp_path / "train.jsonl"], "cannot write in"),
        ([*models, "--predictions", tmp_path / "train.jsonl"], "already exists"),
    ]:
        with pytest.raises(UserError, match=message):
            cli("compare", *arguments, *task(tmp_path))
    assert not fits


@pytest.mark.long
def test_ranks_share_each_fine_tune_and_what_is_kept(models, fits, tmp_path, capsys):
    flags = ["compare", *models, *task(tmp_path)[:4], "--epochs", 2, "--seeds", 2, "--device", "cpu"]
    together = json.loads(launch("-m", "pretrain", *flags, ranks=2, stderr=subprocess.DEVNULL))
    assert printed(capsys, *flags) == together and not fits


@pytest.mark.long
def test_the_published_tiny_model_is_better_than_a_random_one(tmp_path, capsys):
    data, name = shared("data/ncbi-disease"), hub_model(TINY_BERT)
    torch.manual_seed(0)
    transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.from_pretrained(name)).save_pretrained(
        tmp_path
    )
    files = ["--train", data / "devel.tsv", "--test", data / "test.tsv", "--tokenizer", name]
    assert printed(capsys, "compare", tmp_path, name, *files)["models"][1]["verdict"] == "better"
