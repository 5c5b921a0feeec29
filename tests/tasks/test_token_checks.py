"""Labelled text that is huge, unknown to the tokenizer, or given other ids by the saved one."""

import json
import logging
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import pretrain
from pretrain.data import Tokenizer, load_tokenizer
from pretrain.data.tokenize import starts
from pretrain.errors import UserError
from pretrain.model import stock_library
from pretrain.model.io.huggingface import read_stock_config
from pretrain.tasks.encoding import encode_texts
from pretrain.tasks.fine_tuner import FineTuner
from pretrain.tasks.token_checks import check_texts
from tests.data.test_kept_text import with_added_tokens
from tests.helpers import cli
from tests.published import FAMILIES, printed, publish, stock_tokenizer
from tests.tasks.test_minimal_pairs import stock_likelihood
from tests.tasks.test_stock_tokens import TASKS, WORDS, rows_of

THAI = ["วันนี้อากาศดีมาก", "ฉันชอบกินข้าวผัด", "ภาพยนตร์เรื่องนี้น่าเบื่อ"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: publish(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


def files_of(task, words, folder, change=lambda rows: None):
    files = {split: folder / f"{split}.jsonl" for split in ("train", "test")}
    for split, path in files.items():
        change(rows := list(rows_of(task, words, 12, split)))
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return files | {"device": "cpu", "epochs": 1}


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(FineTuner, "_train", lambda *_: pytest.fail("it trains"))


@pytest.mark.parametrize("task", TASKS)
def test_text_that_the_model_cannot_read_is_refused(task, models, tmp_path, no_training):
    with pytest.raises(UserError, match=r"100% of the characters .* unknown to the tokenizer: use a model"):
        pretrain.finetune(models["bert"], **files_of(task, THAI, tmp_path))


def test_a_rank_that_loaded_no_weights_gets_no_warning_for_each_cut_pair(tmp_path, caplog, monkeypatch):
    (tmp_path / "vocab.txt").write_text("<cls>\n<pad>\n<eos>\n<unk>\nA\nC\nG\n<mask>")
    transformers.EsmTokenizer(str(tmp_path / "vocab.txt")).save_pretrained(tmp_path)
    config = SimpleNamespace(model_type="esm", segments=1)
    start = SimpleNamespace(tokenizer=load_tokenizer(tmp_path), config=config, max_length=8, location="any")
    stock_library.UNDO.close()
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with caplog.at_level(logging.WARNING, "transformers"), stock_library.UNDO:
        check_texts([["ACG" * 5, "GCA" * 5]], start)
    assert not caplog.text


def test_some_unknown_text_is_named(models, tmp_path, caplog):
    files = files_of("classes", [*WORDS, THAI[0]], tmp_path)
    cli("finetune", models["bert"], "--train", files["train"], "--test", files["test"], "--epochs", 1)
    assert caplog.text.count("of the examples are unknown to the tokenizer") == 1


@pytest.mark.parametrize("task", ["classes", "tags"])
def test_other_ids_from_the_saved_tokenizer_are_found_before_training(task, tmp_path, monkeypatch, no_training):
    """Only one row in 600 has the token that the faulty folder loses."""
    stock = with_added_tokens(publish(tmp_path / "model", vocab_size=600), "bert")
    save = Tokenizer.save

    def without_the_last_added_token(self, folder, *arguments, **options):
        save(self, folder, *arguments, **options)
        if "cache" not in str(folder):
            spec = json.loads((path := Path(folder, "tokenizer.json")).read_text())
            path.write_text(json.dumps(spec | {"added_tokens": spec["added_tokens"][:-1]}))

    def change(rows):
        rows += rows_of(task, WORDS, 600, 0)
        rows[301] = next(rows_of(task, [stock.convert_ids_to_tokens(len(stock) - 1)], 1, 0))

    monkeypatch.setattr(Tokenizer, "save", without_the_last_added_token)
    with pytest.raises(UserError, match=r"other ids from the tokenizer as it would be saved for 1 of .*\['zyprexa'"):
        pretrain.finetune(tmp_path / "model", **files_of(task, WORDS, tmp_path, change))


PARTS = st.sampled_from(
    ["the ", "of, ", "zq", "q" * 90, " " * 700, "a" * 1500, "中", "[SEP]", "</s>", "the name " * 99]
)


@pytest.mark.parametrize("family", FAMILIES)
@given(st.lists(st.lists(PARTS, min_size=1, max_size=9).map("".join), min_size=1, max_size=2), st.integers(8, 40))
def test_a_text_that_is_cut_first_has_the_ids_of_stocks_truncation(family, models, row, length):
    tokenizer, config = load_tokenizer(models[family]), read_stock_config(str(models[family]))
    length += 400 * (len(row) - 1)  # stock makes a pair of every two stretches that it cuts off
    columns, stock = [[text] for text in row], stock_tokenizer(family)
    ours = encode_texts(tokenizer, config, columns, length)
    assert [ours.ids.tolist()] == stock(*columns, truncation=True, max_length=length).input_ids
    assert ours.truncated == (len(stock(*columns, verbose=False).input_ids[0]) > length)


@pytest.mark.parametrize(
    "row",
    [
        ["acgt" * 20_000 + " the name"],
        [" " * 80_000 + "the name " * 30],
        ["the " * 1900, "of " * 1600],
        ["the " * 1200, "of " * 1900],
    ],
    ids=["word", "spaces", "first", "second"],
)
def test_so_has_one_that_is_past_the_longest_start(row, models, monkeypatch):
    monkeypatch.setattr(starts, "_LONGEST", 4000)
    columns, config = [[text] for text in row], read_stock_config(str(models["bert"]))
    ours = encode_texts(load_tokenizer(models["bert"]), config, columns, 20)
    assert [ours.ids.tolist()] == stock_tokenizer("bert")(*columns, truncation=True, max_length=20).input_ids


@pytest.mark.parametrize("task", ["classes", "pairs", "tags", "search"])
def test_little_of_a_huge_row_is_tokenized(task, models, tmp_path, monkeypatch):
    huge, sizes, encode_flat = " ".join(random.Random(0).choices(WORDS, k=100_000)), [], Tokenizer.encode_flat

    def change(rows):
        name = {"classes": "text", "pairs": "sentence2", "tags": "tokens", "search": "passage"}[task]
        rows[0][name] = [huge.replace(" ", ","), *rows[0][name][1:]] if task == "tags" else huge

    monkeypatch.setattr(
        Tokenizer, "encode_flat", lambda self, texts: sizes.extend(map(len, texts)) or encode_flat(self, texts)
    )
    result = pretrain.finetune(models["roberta"], **files_of(task, WORDS, tmp_path, change))
    assert max(sizes) < len(huge) / 20 and result.steps and (result.test_truncated or task == "tags")


def test_an_exported_classifier_cuts_text_where_it_was_scored(models, tmp_path):
    files = files_of("classes", WORDS, tmp_path)
    pretrain.finetune(models["bert"], **files, max_seq_length=9, output_dir=tmp_path / "tuned")
    pretrain.export(tmp_path / "tuned", output_dir=tmp_path / "exported")
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert len(stock("the " * 30, truncation=True).input_ids) == 9


def test_minimal_pairs_get_stocks_ids(tmp_path, capsys):
    tokenizer = with_added_tokens(folder := publish(tmp_path / "model", "roberta", vocab_size=600), "roberta")
    good, bad = "the [DRUG] is </s> a <pad> name", "the is [DRUG] a name"
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"sentence_good": good, "sentence_bad": bad}))
    result = printed(capsys, "evaluate", folder, "--pairs", tmp_path / "pairs.jsonl")["pseudo_perplexity"]
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    for name, sentence in (("good", good), ("bad", bad)):
        total, tokens = stock_likelihood(model, tokenizer, sentence)
        assert result[name] == pytest.approx(np.exp(-total / tokens), rel=1e-4)
