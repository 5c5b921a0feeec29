import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.config.data import CorpusSettings
from pretrain.data import Tokenizer, load_tokenizer
from pretrain.data.read.find_files import built_in, find_files
from pretrain.data.tokenize import encode, train_vocabulary
from pretrain.data.tokenize.loading import BERT_ROLES, word_piece
from pretrain.data.tokenize.tokenizer import SENTENCE
from pretrain.data.tokenize.train_vocabulary import train_tokenizer
from pretrain.errors import UserError
from tests.data.corpora import SPECIALS, UNK, ids_of, load, prepared, prose, write_documents, write_vocabulary
from tests.helpers import hub_model, launch

WORLD = [
    "今天天气很好，我们去公园散步。",
    "がっこうへ いきます。パンと ハンは ちがいます。",
    "오늘은 날씨가 좋습니다.",
    "मैं किताब पढ़ता हूँ।",
    "Él está en el CAFÉ, año tras año.",
]


def train(tmp_path, texts, **settings):
    return train_tokenizer(find_files(write_documents(tmp_path / "a.jsonl", texts)), CorpusSettings(**settings))


@pytest.mark.parametrize("cased", [False, True])
def test_a_trained_vocabulary_keeps_every_script_and_accent(cased, tmp_path):
    tokenizer = train(tmp_path, WORLD, cased=cased)
    for text, ids in zip(WORLD, tokenizer.encode(WORLD), strict=True):
        assert tokenizer.decode(ids).replace(" ", "") == (text if cased else text.lower()).replace(" ", "")


@pytest.mark.parametrize("cased", [False, True])
def test_saved_files_give_the_same_ids_in_stock_transformers(cased, tmp_path):
    from transformers import AutoTokenizer

    tokenizer, texts = train(tmp_path, WORLD + prose(20), cased=cased), WORLD + prose(3, seed=1)
    tokenizer.save(tmp_path / "saved", max_length=64)
    stock = AutoTokenizer.from_pretrained(tmp_path / "saved")
    first, second, *_ = ids = [each.tolist() for each in tokenizer.encode(texts)]
    assert stock(texts, add_special_tokens=False).input_ids == ids
    pair = stock(texts[0], texts[1])
    assert pair.input_ids == [tokenizer.cls_id, *first, tokenizer.sep_id, *second, tokenizer.sep_id]
    assert pair.token_type_ids == [0] * (len(first) + 2) + [1] * (len(second) + 1)
    assert tokenizer.mask_id in stock("a [MASK] b").input_ids and stock.model_max_length == 64

    stock.save_pretrained(tmp_path / "again")
    assert load_tokenizer(tmp_path / "again").fingerprint == tokenizer.fingerprint
    assert load_tokenizer(tmp_path / "saved").fingerprint == tokenizer.fingerprint
    assert [each.tolist() for each in load_tokenizer(tmp_path / "saved" / "vocab.txt", cased).encode(texts)] == ids


def test_the_same_text_gives_the_same_vocabulary_in_any_process():
    program = (
        "from pretrain.config.data import CorpusSettings as S; from pretrain.data.read.find_files import built_in;"
        "from pretrain.data.tokenize.train_vocabulary import train_tokenizer;"
        "print(train_tokenizer([built_in()], S()).fingerprint)"
    )
    here = train_tokenizer([built_in()], CorpusSettings())
    assert 2000 < here.vocab_size < 5000
    for threads in ("1", "3"):
        assert launch("-c", program, env={"RAYON_NUM_THREADS": threads}).strip() == here.fingerprint


def test_a_vocabulary_smaller_than_the_alphabet_has_the_size_asked_for(tmp_path):
    common, rare = ("".join(chr(start + n) for n in range(count)) for start, count in ((0x4E00, 50), (0x5000, 400)))
    tokenizer = train(tmp_path, [common] * 3 + [rare], vocab_size=100)
    assert tokenizer.vocab_size == 100 and UNK not in tokenizer.encode([common])[0]


def test_a_large_corpus_is_sampled_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(train_vocabulary, "_BLOCK", 100)
    monkeypatch.setattr(train_vocabulary, "_SAMPLE", 20)
    tokenizer = train(tmp_path, ["early " * 20] * 500 + ["late " * 20] * 500)
    assert len(tokenizer.encode(["early late"])[0]) == 2


@given(st.lists(st.text("aBcΣé\u0301中。#[] \t\u200b", max_size=30) | st.sampled_from(WORLD), min_size=1))
def test_tokenizing_each_distinct_word_once_changes_no_id(texts):
    words = [prefix + letter for letter in "abcσςe中。#[]" for prefix in ("", "##")]
    tokenizer = Tokenizer(word_piece([*SPECIALS, *words, "ab", "##bc"], True, True), BERT_ROLES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encode, "_BATCH", 40)
        assert tokenizer.splits_at_spaces
        assert all(map(np.array_equal, encode.encode(texts, tokenizer, by_word_from=0), tokenizer.encode_flat(texts)))


def test_a_literal_special_token_stays_text(tmp_path):
    text = "Fill the [MASK] before [SEP] and [CLS] or [PAD] [UNK]."
    corpus = prepared(tmp_path / "out", write_documents(tmp_path / "a.jsonl", [text]), cased=True)
    assert corpus.tokens.whole().min() >= len(SPECIALS)
    assert load_tokenizer(tmp_path / "out").decode(corpus.tokens.whole()).replace(" ", "") == text.replace(" ", "")


def test_a_vocabulary_breaks_at_line_feeds_only(tmp_path):
    words = ["a", "\u2028", "##\u2028", "\x85", "b"]
    (tmp_path / "vocab.txt").write_bytes(("\ufeff" + "\r\n".join(SPECIALS + words) + "\r\n\r\n").encode())
    tokenizer = load_tokenizer(tmp_path / "vocab.txt")
    assert tokenizer.vocab_size == 10 and tokenizer.encode(["A b"])[0].tolist() == [5, 9]
    tokenizer.save(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved" / "vocab.txt").fingerprint == tokenizer.fingerprint


def test_a_published_vocabulary_strips_accents_unless_told_otherwise(tmp_path):
    path = write_vocabulary(tmp_path / "vocab.txt", ["cafe", "Caf", *"abcdefghijklmnopqrstuvwxyz"])
    assert load_tokenizer(path).encode(["CAFÉ"])[0].tolist() == [5]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False}))
    assert load_tokenizer(tmp_path).encode(["Caf CAFE"])[0].tolist() == [6, UNK]


@pytest.mark.parametrize(
    ("config", "ids", "warning"),
    [
        (None, [5, 6], "read as with --cased"),
        ({"do_lower_case": True}, [6, 6], "do_lower_case leaves unused"),
    ],
)
def test_a_cased_vocabulary_keeps_its_case_unless_it_is_configured(config, ids, warning, tmp_path, caplog):
    write_vocabulary(tmp_path / "vocab.txt", ["The", "the"])
    if config:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert load_tokenizer(tmp_path).encode(["The the"])[0].tolist() == ids
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.txt", None, "no such file"),
        ("vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\na\n", r"no \[MASK\]"),
        ("tokenizer.json", "{}", "not a tokenizer.json"),
    ],
)
def test_a_bad_tokenizer_is_refused(name, content, cause, tmp_path):
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=cause):
        load_tokenizer(tmp_path / name)


def test_a_tokenizer_that_does_not_fit_the_corpus(tmp_path, caplog):
    tokenizer = write_vocabulary(tmp_path / "vocab.txt", ["a", "."])
    with pytest.raises(UserError, match=r"100% of the tokens of --data are unknown.*--tokenizer"):
        load(data=(write_documents(tmp_path / "a.jsonl", WORLD[:2]),), tokenizer=tokenizer)
    load(data=(write_documents(tmp_path / "b.jsonl", ["a a a a. a a a b." * 9]),), tokenizer=tokenizer)
    assert "10% of the tokens of --data are unknown" in caplog.text


def test_a_corpus_prepared_for_another_model_is_refused(tmp_path):
    prepared(tmp_path / "out", write_documents(tmp_path / "a.jsonl", prose(9)))
    with pytest.raises(UserError, match="prepared with another tokenizer"):
        load(data=(str(tmp_path / "out"),), tokenizer=write_vocabulary(tmp_path / "vocab.txt", ["a"]))


@pytest.mark.parametrize(
    "name",
    [
        "google/bert_uncased_L-2_H-128_A-2",
        "google-bert/bert-base-cased",
        "FacebookAI/roberta-base",
        "answerdotai/ModernBERT-base",
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.long),
    ],
)
def test_published_tokenizers(name, tmp_path):
    from transformers import AutoConfig, AutoTokenizer

    tokenizer, stock = load_tokenizer(hub_model(name)), AutoTokenizer.from_pretrained(name)
    tokenizer.save(tmp_path / "saved")
    AutoConfig.from_pretrained(name).save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved(f"a {stock.mask_token} b", WORLD[4]).input_ids == stock(f"a {stock.mask_token} b", WORLD[4]).input_ids
    ours = tokenizer.pad_id, tokenizer.cls_id, tokenizer.sep_id, tokenizer.mask_id
    assert ours == (stock.pad_token_id, stock.cls_token_id, stock.sep_token_id, stock.mask_token_id)
    assert not set(ours) & set(tokenizer.encode(["<s> </s> <mask> <pad> [CLS] [SEP] [MASK] [PAD]"])[0])

    # A long document is tokenized in fragments, which must not show.
    text = " ".join(prose(60) + WORLD)
    corpus = prepared(tmp_path / "out", write_documents(tmp_path / "a.jsonl", [text]), tokenizer=name)
    assert len(text) > 8192 and ids_of(corpus) == [stock(text, add_special_tokens=False).input_ids]

    (ids,) = tokenizer.encode([" Mr. Quillfeather sneezed, thunderously. Then he left."])
    words = [
        tokenizer.decode(word).strip().lower() for word in np.split(ids, np.flatnonzero(tokenizer.word_starts(ids)))
    ]
    assert words[1:] == ["mr", ".", "quillfeather", "sneezed", ",", "thunderously", ".", "then", "he", "left", "."]
    (start,) = np.flatnonzero(tokenizer.breaks(ids) == SENTENCE)
    assert tokenizer.decode(ids[start:]).lower().split()[0] == "then"
