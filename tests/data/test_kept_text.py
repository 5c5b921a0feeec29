"""What a corpus keeps of its text: added tokens, accents in either form, joiners, and a count of what is lost."""

import json
import random
import unicodedata

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers

from pretrain.data import Tokenizer, load_tokenizer
from pretrain.data.tokenize import encode
from pretrain.data.tokenize.loading import BERT_ROLES
from pretrain.data.tokenize.tokenizer import JOINERS, dropping_controls_but
from pretrain.errors import UserError
from tests.data.corpora import SPECIALS, ids_of, load, prepared, prose, write_documents, write_vocabulary
from tests.data.test_published_tokenizers import publish as tokenizer_files
from tests.data.test_published_tokenizers import words
from tests.data.test_tokenizer import train
from tests.helpers import SMALL_MODEL, cli, metrics
from tests.published import FAMILIES, TEXT, publish, stock_tokenizer

MARKED = [f"{text} [DRUG] the<e1>name zyprexa {text}" for text in prose(12)]
ACCENTED = "Tiếng Việt được viết với dấu, 오늘은 날씨가 좋습니다, がっこう, Él está en el café. \u095bर"
PERSIAN = "من هر روز به کتاب\u200cخانه می\u200cروم و نامه\u200cای می\u200cنویسم."


def with_added_tokens(folder, family):
    stock_tokenizer(family).save_pretrained(folder)
    stock = transformers.AutoTokenizer.from_pretrained(folder)
    stock.add_special_tokens({"additional_special_tokens": ["[DRUG]", "<e1>"]})
    stock.add_tokens(["zyprexa"])
    stock.save_pretrained(folder)
    return stock


@pytest.mark.parametrize("family", FAMILIES)
def test_an_added_special_token_is_one_token_of_a_corpus(family, tmp_path):
    stock, text = with_added_tokens(tmp_path / "given", family), write_documents(tmp_path / "a.jsonl", MARKED)
    expected = stock(MARKED, add_special_tokens=False).input_ids
    assert ids_of(prepared(tmp_path / "out", text, tokenizer=str(tmp_path / "given"))) == expected
    tokenizer = load_tokenizer(tmp_path / "out")
    assert encode.encode(MARKED, tokenizer, by_word_from=0).ids.tolist() == [id for ids in expected for id in ids]
    assert not tokenizer.ordinary[stock.convert_tokens_to_ids("[DRUG]")]
    assert tokenizer.sep_id not in tokenizer.encode([f"a {stock.sep_token} b"])[0]


def test_a_word_of_the_vocabulary_that_the_configuration_makes_special_is_one_token(tmp_path):
    config = {"tokenizer_class": "BertTokenizer", "additional_special_tokens": ["[unused1]"]}
    words(tmp_path, ["[unused1]"], tokenizer_config=config)
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path)("a [unused1] b", add_special_tokens=False).input_ids
    assert load_tokenizer(tmp_path).encode(["a [unused1] b"])[0].tolist() == stock and len(stock) == 3


def test_a_cached_corpus_in_which_they_are_split_is_not_taken_for_one_with_them_whole(tmp_path):
    stock, text = with_added_tokens(tmp_path / "given", "bert"), write_documents(tmp_path / "a.jsonl", MARKED)
    split, whole = (
        load(data=(text,), tokenizer=str(tmp_path / "given"), whole_special_tokens=each).token_counts
        for each in (False, True)
    )
    marker, bracket = stock.convert_tokens_to_ids(["[DRUG]", "["])
    assert split[marker] == whole[bracket] == 0 < min(split[bracket], whole[marker])


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram", "characters"])
def test_both_forms_of_an_accent_give_the_same_tokens(kind, form, tmp_path):
    tokenizer = train(tmp_path, [unicodedata.normalize(form, ACCENTED)] * 3, tokenizer_type=kind, cased=True)
    tokenizer.save(tmp_path / "saved")
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    texts = [ACCENTED, *(unicodedata.normalize(each, ACCENTED) for each in ("NFC", "NFD"))]
    ids = tokenizer.encode(texts[:1])[0].tolist()
    assert stock(texts, add_special_tokens=False).input_ids == [ids] * 3 and tokenizer.unk_id not in ids
    assert tokenizer.splits_at_spaces or tokenizer.splits_before_spaces or kind == "characters"


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram", "characters"])
def test_a_trained_tokenizer_keeps_the_joiners_of_persian(kind, tmp_path):
    corpus = prepared(tmp_path / "out", write_documents(tmp_path / "a.jsonl", [PERSIAN] * 3), tokenizer_type=kind)
    stock = transformers.AutoTokenizer.from_pretrained(corpus.folder / "tokenizer")
    assert stock(PERSIAN, add_special_tokens=False).input_ids == ids_of(corpus)[0]
    assert stock.decode(ids_of(corpus)[0]).replace(" .", ".") == PERSIAN and not corpus.manifest["unknown_characters"]


@given(st.text(st.sampled_from("aB \t\n\x00\x85\xad\u200b\u200c\u200d\u2028\ue000\ufeff\ufffd中"), max_size=12))
def test_all_else_is_cleaned_as_bert_cleans_it(text):
    ours = normalizers.Sequence([dropping_controls_but(JOINERS[0]), normalizers.BertNormalizer(clean_text=False)])
    theirs = normalizers.BertNormalizer().normalize_str(text.replace(JOINERS[0], "z"))
    assert ours.normalize_str(text).replace(JOINERS[0], "z").split() == theirs.split()


def test_a_trained_tokenizer_keeps_long_phrases_of_a_script_without_spaces(tmp_path):
    rng, thai = random.Random(0), ["วันนี้", "อากาศ", "ดีมาก", "ฉัน", "ชอบ", "กิน", "ข้าวผัด", "ภาพยนตร์", "เรื่องนี้"]
    texts = [" ".join("".join(rng.choices(thai, k=k)) for k in (5, 25, 60)) for _ in range(9)]
    corpus = prepared(tmp_path / "out", write_documents(tmp_path / "a.jsonl", texts))
    stock, tokenizer = (
        transformers.AutoTokenizer.from_pretrained(corpus.folder / "tokenizer"),
        load_tokenizer(corpus.folder),
    )
    assert stock(texts, add_special_tokens=False).input_ids == ids_of(corpus)
    assert [stock.decode(ids).replace(" ", "") for ids in ids_of(corpus)] == [text.replace(" ", "") for text in texts]
    assert tokenizer.splits_at_spaces
    assert encode.encode(texts, tokenizer, by_word_from=0).ids.tolist() == corpus.tokens.whole().tolist()


@pytest.mark.parametrize(
    "model",
    [
        models.Unigram([(token, 0.0) for token in [*SPECIALS, "a"]], None),
        models.WordLevel({token: id for id, token in enumerate([*SPECIALS, "a"])}, "<unk>"),
    ],
)
def test_a_tokenizer_that_fails_on_unknown_text_is_refused_only_for_such_text(model, tmp_path):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.save(path := str(tmp_path / "tokenizer.json"))
    assert ids_of(prepared(tmp_path / "a", write_documents(tmp_path / "a.jsonl", ["a a"]), tokenizer=path)) == [[5, 5]]
    with pytest.raises(UserError, match="cannot spell some of the text"):
        prepared(tmp_path / "b", write_documents(tmp_path / "b.jsonl", ["a b"]), tokenizer=path)


def test_text_that_needs_no_further_step_gets_berts_own_tokenizer(tmp_path):
    tokenizer = train(tmp_path, [*prose(5), "“今天天气很好”"])
    assert tokenizer.is_plain_bert and tokenizer.dropped_joiners == JOINERS
    tokenizer.save(tmp_path / "saved")
    assert isinstance(transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"), transformers.BertTokenizer)


def test_a_program_that_names_berts_class_still_gets_the_case_and_accents(tmp_path):
    (tokenizer := train(tmp_path, [ACCENTED[:-3]] * 3, cased=True)).save(tmp_path / "saved")
    stock = transformers.BertTokenizer.from_pretrained(tmp_path / "saved")
    assert stock(ACCENTED[:-3]).input_ids[1:-1] == tokenizer.encode([ACCENTED[:-3]])[0].tolist()


def test_joiners_that_a_given_tokenizer_drops_are_counted(tmp_path):
    tokenizer = load_tokenizer(write_vocabulary(tmp_path / "vocab.txt", ["ab"]))
    assert encode.encode(["a\u200cb ab", "a\u200db"], tokenizer).lost == 2


@pytest.mark.parametrize("is_byte_level", [False, True])
def test_letters_that_a_bpe_without_an_unknown_token_drops_are_counted(is_byte_level, tmp_path, capsys):
    vocabulary = {token: id for id, token in enumerate([*SPECIALS, "C", "O", "Ġ", "CC"])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("C", "C")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False) if is_byte_level else pre_tokenizers.WhitespaceSplit()
    Tokenizer(backend, BERT_ROLES).save(given := tmp_path / "given")
    text = write_documents(tmp_path / "a.jsonl", ["CCBrO CCO", "OC"])
    cli("prepare", "--data", text, "--tokenizer", given, "--output-dir", tmp_path / "out")
    assert "Unknown text    20.000% of the characters" in capsys.readouterr().out
    assert encode.encode(["CCBrO CCO CCBrO"], load_tokenizer(given), by_word_from=0).lost == 4
    with pytest.raises(UserError, match="80% of the characters"):
        load(data=(write_documents(tmp_path / "b.jsonl", ["BrBrC"] * 9),), tokenizer=str(given))


def test_a_tokenizer_that_stock_would_not_load_beside_the_model_is_refused_before_training(tmp_path):
    text = write_documents(tmp_path / "a.jsonl", ["MKTAYIAKQR" * n for n in range(1, 20)])
    (config := tmp_path / "config.json").write_text(json.dumps({"model_type": "modernbert", **SMALL_MODEL}))
    flags = ["--data", text, "--tokenizer", tokenizer_files("esm", tmp_path), "--model", config, "--max-steps", 1]
    with pytest.raises(UserError, match="as it would be saved"):
        cli(*flags, "--output-dir", tmp_path / "run")
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_the_card_of_an_exported_model_does_not_decide_the_order_of_samples(tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    flags = ["--data", text, "--max-seq-length", 32, "--global-batch-size", 4, "--eval-samples", 8, "--max-steps", 3]
    cli("export", publish(tmp_path / "published"), "--output-dir", exported := tmp_path / "exported")

    def losses(source, name):
        cli("--init-from", source, *flags, "--device", "cpu", "--output-dir", tmp_path / name)
        return metrics(tmp_path / name, "loss")

    first = losses(exported, "first")
    (exported / "README.md").write_text("# My model\n")
    assert losses(exported, "edited") == first != losses(tmp_path / "published", "other")
