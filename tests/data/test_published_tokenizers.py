"""Every way in which a tokenizer is published gives stock's ids, and is saved so that stock gives them again."""

import functools
import io
import json

import pytest
import tokenizers
import transformers

from pretrain.data import load_tokenizer
from pretrain.errors import UserError
from tests.data.corpora import SPECIALS, ids_of, prepared, prose, write_documents, write_vocabulary
from tests.helpers import hub_model, launch

TEXTS = [*prose(3), "学生は日本語を勉強する。", "Él está en el CAFÉ, ½ año.", "MKTAYIAKQR jjA <null_1>"]
WORDS = sorted({*"abcdefghijklmnopqrstuvwxyz.", *" ".join(TEXTS[:2]).lower().split(), "##s", "##e"})
MECAB = {"tokenizer_class": "BertJapaneseTokenizer", "do_lower_case": False, "word_tokenizer_type": "mecab"}
MECAB["mecab_kwargs"] = {"mecab_dic": "unidic_lite"}


def write(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def words(folder, extra=(), **files):
    write_vocabulary(folder / "vocab.txt", [*WORDS, *extra, "last"])
    write(folder, **{"config": {"model_type": "bert"}} | files)


@functools.cache
def _sentence_piece(**options):
    import sentencepiece

    model = io.BytesIO()
    options |= {"vocab_size": 120, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(prose(40)), model_writer=model, **options)
    return model.getvalue()


def sentence_piece(folder, model_type, file, **options):
    (folder / file).write_bytes(_sentence_piece(**options))
    write(folder, config={"model_type": model_type})


def bpe(folder, whole=False, **files):
    backend = tokenizers.ByteLevelBPETokenizer()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    backend.train_from_iterator(prose(20), vocab_size=330, special_tokens=specials, show_progress=False)
    backend.save(str(folder / "tokenizer.json")) if whole else backend.save_model(str(folder))
    write(folder, **files)


def esm(folder):
    (folder / "vocab.txt").write_text(
        "\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIKQYM.-", "<null_1>", "<mask>"])
    )
    write(folder, config={"model_type": "esm"})


def mpnet(folder):
    (folder / "vocab.txt").write_text("\n".join(["<s>", "<pad>", "</s>", "<unk>", *SPECIALS, *WORDS, "<mask>"]))
    write(folder, config={"model_type": "mpnet"})


def japanese(folder):
    pytest.importorskip("fugashi")
    words(folder, ["学生", "は", "日本", "語", "を", "勉強", "する", "。", "学", "生", "##を"], tokenizer_config=MECAB)


ALBERT = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1, "control_symbols": "[CLS],[SEP],[MASK]"}
DEBERTA = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "pad_piece": "[PAD]", "bos_piece": "[CLS]"}
DEBERTA |= {"eos_piece": "[SEP]", "unk_piece": "[UNK]"}
ROBERTA = {"model_type": "roberta"}
PUBLISHED = {
    "distilbert": lambda folder: words(folder, config={"model_type": "distilbert"}),
    "blank-and-repeated-lines": lambda folder: words(folder, ["", "the", "", "a"]),
    "added-tokens": lambda folder: words(folder, added_tokens={"café": len(WORDS) + 6}),
    "mpnet": mpnet,
    "esm": esm,
    "mecab": japanese,
    "albert": lambda folder: sentence_piece(folder, "albert", "spiece.model", **ALBERT),
    "deberta-v2": lambda folder: sentence_piece(folder, "deberta-v2", "spm.model", **DEBERTA),
    "camembert": lambda folder: sentence_piece(folder, "camembert", "sentencepiece.bpe.model"),
    "xlm-roberta": lambda folder: sentence_piece(folder, "xlm-roberta", "sentencepiece.bpe.model"),
    "vocab-and-merges": lambda folder: bpe(folder, config=ROBERTA),
    "prefix-space": lambda folder: bpe(folder, True, config=ROBERTA, tokenizer_config={"add_prefix_space": True}),
}


def publish(name, tmp_path):
    (folder := tmp_path / name).mkdir()
    PUBLISHED[name](folder)
    return folder


def save_beside_its_model(source, folder):
    tokenizer = load_tokenizer(source)
    tokenizer.save(folder, max_length=77)
    (folder / "config.json").write_text(
        json.dumps({"model_type": transformers.AutoConfig.from_pretrained(source).model_type})
    )
    return tokenizer


def hold_to_stock(source, tmp_path):
    stock, tokenizer = (
        transformers.AutoTokenizer.from_pretrained(source),
        save_beside_its_model(source, tmp_path / "saved"),
    )
    saved, again = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"), load_tokenizer(tmp_path / "saved")
    ids = [each.tolist() for each in tokenizer.encode(TEXTS)]
    assert (
        [[tokenizer.cls_id, *each, tokenizer.sep_id] for each in ids]
        == stock(TEXTS).input_ids
        == saved(TEXTS).input_ids
    )
    assert [each.tolist() for each in again.encode(TEXTS)] == ids and again.fingerprint == tokenizer.fingerprint
    assert (tokenizer.pad_id, tokenizer.mask_id) == (stock.pad_token_id, stock.mask_token_id)
    assert saved.model_max_length == 77 and tokenizer.vocab_size == max(stock.get_vocab().values()) + 1

    pair = [each for text, _, id in again.template(2) for each in ([id] if text is None else ids[text])]
    assert pair == stock(*TEXTS[:2]).input_ids == saved(*TEXTS[:2]).input_ids
    assert saved(f"a{stock.mask_token} b").input_ids == stock(f"a{stock.mask_token} b").input_ids
    assert tokenizer.mask_id not in tokenizer.encode([f"a {stock.mask_token} b"])[0]
    corpus = prepared(tmp_path / "corpus", write_documents(tmp_path / "a.jsonl", TEXTS), tokenizer=str(source))
    assert ids_of(corpus) == ids


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_files_of_each_kind(name, tmp_path):
    hold_to_stock(publish(name, tmp_path), tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "facebook/esm2_t6_8M_UR50D",
        "sentence-transformers/all-mpnet-base-v2",
        pytest.param("distilbert/distilbert-base-uncased", marks=pytest.mark.long),
        pytest.param("albert/albert-base-v2", marks=pytest.mark.long),
    ],
)
def test_models_on_the_hub(name, tmp_path):
    hold_to_stock(hub_model(name), tmp_path)


def test_mecab_finds_words_that_a_plain_tokenizer_would_not(tmp_path):
    folder = publish("mecab", tmp_path)
    tokenizer = load_tokenizer(folder)
    assert " ".join(map(tokenizer.token, tokenizer.encode(TEXTS[3:4])[0])) == "学生 は 日本 語 を 勉強 する 。"


def test_a_prepared_corpus_and_a_warm_cache_need_no_transformers(tmp_path):
    folder, text = publish("mecab", tmp_path), write_documents(tmp_path / "a.jsonl", TEXTS[3:4] * 9)
    prepared(tmp_path / "corpus", text, tokenizer=str(folder), cache_dir=tmp_path / "cache")
    program = f"""
import sys
from pretrain.config.data import DataSettings
from pretrain.data import load_data
from pretrain.parallel import Group
for given in ({{}}, {{"tokenizer": {str(folder)!r}}}):
    settings = DataSettings(data=[{str(tmp_path / "corpus")!r}], cache_dir={str(tmp_path / "cache")!r}, **given)
    data = load_data(settings, Group())
    data.batches(0, 2, 0, 1, 1)
    data.tokenizer.save({str(tmp_path / "saved")!r})
print("transformers" in sys.modules)
"""
    assert launch("-c", program).split()[-1] == "False"


def test_a_folder_that_we_saved_is_read_from_its_pipeline_whatever_its_class_would_build(tmp_path):
    load_tokenizer(publish("distilbert", tmp_path)).save(folder := tmp_path / "saved")
    spec = json.loads((folder / "tokenizer.json").read_text())
    write(folder, tokenizer=spec | {"pre_tokenizer": {"type": "WhitespaceSplit"}})
    tokenizer = load_tokenizer(folder)
    assert tokenizer.fingerprint == load_tokenizer(folder / "tokenizer.json").fingerprint
    assert tokenizer.encode(["a.b"])[0].tolist() == [tokenizer.unk_id]

    config = json.loads((folder / "tokenizer_config.json").read_text())
    write(folder, tokenizer_config=config | {"clean_up_tokenization_spaces": True})  # as transformers saves it
    assert load_tokenizer(folder).is_plain_bert


def test_a_bpe_without_a_post_processor_is_saved_with_the_tokens_that_it_was_trained_with(tmp_path):
    bpe(tmp_path, whole=True)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    for post_processor in (spec["post_processor"], None):
        write(tmp_path, tokenizer=spec | {"post_processor": post_processor})
        tokenizer = load_tokenizer(tmp_path / "tokenizer.json")
        tokenizer.save(tmp_path / "saved")
        ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")(TEXTS[0]).input_ids
        assert ids == [0, *tokenizer.encode(TEXTS[:1])[0], 2]


def test_vocab_and_merges_alone_are_robertas(tmp_path):
    folder = publish("vocab-and-merges", tmp_path)
    fingerprint = load_tokenizer(folder).fingerprint
    (folder / "config.json").unlink()
    assert load_tokenizer(folder).fingerprint == load_tokenizer(folder / "vocab.json").fingerprint == fingerprint
    (folder / "merges.txt").unlink()
    with pytest.raises(UserError, match=r"without its merges\.txt"):
        load_tokenizer(folder)


@pytest.mark.parametrize(("first", "pad", "size"), [("[unused0]", 0, 7), ("b", 7, 8)])
def test_a_vocabulary_without_pad(first, pad, size, tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([first, *SPECIALS[1:], "a", "."]))
    tokenizer = load_tokenizer(tmp_path / "vocab.txt")
    assert (tokenizer.pad_id, tokenizer.vocab_size) == (pad, size)
    tokenizer.save(tmp_path / "saved")
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert stock(["a", "a."], padding=True).input_ids == [[2, 5, 3, pad], [2, 5, 6, 3]]


def test_a_folder_of_googles_with_its_bert_config(tmp_path):
    write_vocabulary(tmp_path / "vocab.txt", ["the", "cafe"])
    write(tmp_path, bert_config={"hidden_size": 8, "vocab_size": 7})
    assert load_tokenizer(tmp_path).encode(["The CAFÉ"])[0].tolist() == [5, 6]


def test_a_tokenizers_own_code_is_never_run(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    words(tmp_path, tokenizer_config={"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}})
    with pytest.raises(UserError, match="needs code of its own"):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_hub_tokenizer_comes_without_a_progress_bar(capfd):
    name = hub_model("google/bert_uncased_L-2_H-128_A-2")
    capfd.readouterr()
    assert load_tokenizer(name).vocab_size == 30_522 and "Fetching" not in capfd.readouterr().err
