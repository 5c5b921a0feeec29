"""Training each type of tokenizer, keeping whitespace, and the check of our ids against stock's."""

import json
import random
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from pretrain.config.data import CorpusSettings
from pretrain.data import load_tokenizer
from pretrain.data.read import documents
from pretrain.data.read.find_files import find_files
from pretrain.data.tokenize import encode, parity
from pretrain.data.tokenize.train_vocabulary import train_tokenizer
from pretrain.errors import UserError
from tests.data.corpora import SAMPLES, ids_of, load, prepared, prose, read, write_documents, write_vocabulary
from tests.helpers import cli, launch, metrics

TYPES = ["bpe", "unigram", "characters"]
TEXTS = [*prose(40), "今天天气很好，我们去公园散步。", "Él está en el CAFÉ, año tras año."]
LIBRARY = Path(sysconfig.get_path("stdlib"))


def proteins():
    rng = random.Random(0)
    return ["".join(rng.choices("ACDEFGHIKLMNPQRSTVWY", k=rng.randint(60, 300))) for _ in range(24)]


@pytest.mark.parametrize("kind", TYPES)
def test_a_trained_tokenizer_keeps_the_text_and_is_stocks(kind, tmp_path):
    corpus = prepared(tmp_path / "out", write_documents(tmp_path / "a.jsonl", TEXTS), tokenizer_type=kind)
    tokenizer, stock = (
        load_tokenizer(corpus.folder),
        transformers.AutoTokenizer.from_pretrained(corpus.folder / "tokenizer"),
    )
    assert tokenizer.model_type == kind and stock.batch_decode(ids_of(corpus)) == TEXTS
    assert stock(TEXTS).input_ids == [[tokenizer.cls_id, *ids, tokenizer.sep_id] for ids in ids_of(corpus)]
    assert (len(corpus.tokens) < len("".join(TEXTS)) / 2) == (kind != "characters")
    assert len(stock("the [MASK] the").input_ids) == len(stock("the the the").input_ids) - 2 * (kind == "characters")
    assert tokenizer.mask_id not in tokenizer.encode(["the [MASK]"])[0]
    with pytest.raises(UserError, match="other files or settings"):
        prepared(tmp_path / "out", tmp_path / "a.jsonl")


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("exact", [False, True])
def test_the_size_that_is_asked_for(kind, exact):
    settings = CorpusSettings(tokenizer_type=kind, vocab_size=500, keep_whitespace=exact)
    assert train_tokenizer(find_files(str(LIBRARY / "argparse.py")), settings).vocab_size == 500


def test_the_same_text_gives_the_same_files_in_any_process():
    program = f"""
from pretrain.config.data import CorpusSettings
from pretrain.store.digests import digest
from pretrain.data.read.find_files import built_in
from pretrain.data.tokenize.train_vocabulary import train_tokenizer
for kind in {TYPES}:
    print(digest(train_tokenizer([built_in()], CorpusSettings(tokenizer_type=kind))._spec()))
"""
    first, second = (launch("-c", program, env={"RAYON_NUM_THREADS": n, "PYTHONHASHSEED": n}) for n in "13")
    assert first == second and len(set(first.split())) == len(TYPES)


@pytest.mark.parametrize("kind", [None, "unigram", "characters"])
def test_source_code_decodes_back_to_the_same_bytes(kind, tmp_path, caplog):
    (odd := tmp_path / "odd.py").write_bytes("\n\n  a = 1\r\n\r\n\tb\x0c = '[MASK] é▁'   \n\n".encode())
    files = [*sorted((LIBRARY / "json").glob("*.py")), odd]
    corpus = prepared(tmp_path / "out", *files, tokenizer_type=kind, keep_whitespace=True)
    stock = transformers.AutoTokenizer.from_pretrained(corpus.folder / "tokenizer")
    assert [text.encode() for text in stock.batch_decode(ids_of(corpus))] == [file.read_bytes() for file in files]
    assert ids_of(corpus)[:-1] == stock([file.read_text() for file in files[:-1]], add_special_tokens=False).input_ids
    assert "--keep-whitespace" not in caplog.text


@pytest.mark.long
def test_a_model_of_the_standard_library_decodes_its_corpus_back_to_the_same_bytes(small, tmp_path):
    # Its tests hold files that are not UTF-8 on purpose.
    others = {"test", "tests", "idle_test", "site-packages"}
    files = [path for path in sorted(LIBRARY.rglob("*.py")) if others.isdisjoint(path.relative_to(LIBRARY).parts)]
    files = [path for path in files if path.stat().st_size]  # an empty file that is given by name is refused
    corpus = prepared(tmp_path / "out", *files, tokenizer_type="bpe", keep_whitespace=True)
    cli(*small[:4], *small[6:], "--data", corpus.folder, "--max-steps", 2, "--output-dir", tmp_path / "run")
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    sources = [file.read_bytes() for file in files]
    assert len(sources) > 500 and [text.encode() for text in stock.batch_decode(ids_of(corpus))] == sources


def test_whitespace_that_is_dropped_or_cannot_be_kept(tmp_path):
    prepared(tmp_path / "out", LIBRARY / "bisect.py", tokenizer_type="bpe", keep_whitespace=False)
    with pytest.raises(UserError, match="prepare it again with --keep-whitespace"):
        load(data=(str(tmp_path / "out"),), keep_whitespace=True)
    with pytest.raises(UserError, match="use --tokenizer-type bpe"):
        cli("prepare", "--keep-whitespace", "--tokenizer-type", "wordpiece", "--output-dir", tmp_path / "other")


def test_tables_and_breaks_keep_indents(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'id,text\r\n1,  a\r\n2,"b\r\n\tc "\r\n')
    assert read(tmp_path / "a.csv", keep_whitespace=True) == ["  a", "b\r\n\tc "]
    (tmp_path / "a.txt").write_bytes(b" a\r\n  b \r\n \r\n\r\n\tc")
    assert read(tmp_path / "a.txt", keep_whitespace=True, document_break="blank-line") == [" a\r\n  b ", "\tc"]
    assert read(tmp_path / "a.txt", keep_whitespace=True, document_break="line") == [" a", "  b ", "\tc"]


@given(
    st.text("ab。 \t\r\n", min_size=1, max_size=60), st.integers(1, 9), st.sampled_from(["blank-line", "line", "file"])
)
def test_exact_documents_do_not_depend_on_where_blocks_end(tmp_path_factory, text, block, document_break):
    (path := tmp_path_factory.getbasetemp() / "exact.txt").write_bytes(text.encode())
    settings = {"keep_whitespace": True, "document_break": document_break, "data_format": "text"}
    whole = read(path, **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "BLOCK", block)
        patch.setattr(documents, "_FRAGMENT", 5)
        assert read(path, **settings) == whole and (document_break != "file" or whole == [text])


@pytest.fixture(scope="module", params=["bpe", "unigram"])
def spaced(request):
    return train_tokenizer(find_files(str(SAMPLES / "prose.txt")), CorpusSettings(tokenizer_type=request.param))


@given(
    st.lists(st.lists(st.text("the's1é\u0301中。▁[\u200b", min_size=1, max_size=6), max_size=9), min_size=1),
    st.booleans(),
)
def test_tokenizing_each_distinct_word_with_its_space_changes_no_id(spaced, rows, continues):
    texts = [" " * (continues and bool(words)) + " ".join(words) for words in rows]
    assert spaced.splits_before_spaces
    by_word, whole = encode.encode(texts, spaced, by_word_from=0), encode.encode(texts, spaced)
    assert np.array_equal(by_word.ids, whole.ids) and np.array_equal(by_word.lengths, whole.lengths)


def test_fasta_gives_one_token_a_residue_and_trains(small, tmp_path):
    records = [f">protein {n}\n{each[:60]}\n{each[60:]}\n" for n, each in enumerate(proteins())]
    (tmp_path / "a.fasta").write_text("".join(records))
    corpus = prepared(tmp_path / "out", tmp_path / "a.fasta")
    assert [len(ids) for ids in ids_of(corpus)] == [len(each) for each in proteins()]
    cli(*small, "--data", tmp_path / "a.fasta", "--max-steps", 2, "--output-dir", tmp_path / "run")
    assert np.isfinite(metrics(tmp_path / "run", "loss")).all()


@pytest.mark.parametrize("by_word", [False, True])
def test_unknown_text_is_counted_in_characters(by_word, tmp_path):
    tokenizer = load_tokenizer(write_vocabulary(tmp_path / "vocab.txt", ["a"]))
    texts = ["a bbb a", "bbb cc", "a"]
    assert encode.encode(texts, tokenizer, by_word_from=0 if by_word else 99).lost == 8


def test_long_words_that_few_unknown_tokens_hide_are_refused(tmp_path, capsys, caplog):
    path = write_documents(tmp_path / "a.jsonl", proteins())
    share = sum(len(each) for each in proteins() if len(each) > 100) / len("".join(proteins()))
    cli("prepare", "--data", path, "--output-dir", tmp_path / "out")
    assert f"{share:.3%} of the characters" in capsys.readouterr().out
    with pytest.raises(UserError, match=rf"{share:.0%} of the characters.*characters"):
        load(data=(path,))


def test_ids_that_stock_would_not_give_are_refused(tmp_path):
    text = write_documents(tmp_path / "a.jsonl", TEXTS)
    folder = prepared(tmp_path / "first", text, tokenizer_type="bpe").folder / "tokenizer"
    spec = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    # RoBERTa's class rebuilds the pipeline, without this step.
    (folder / "tokenizer.json").write_text(json.dumps(spec | {"normalizer": {"type": "Lowercase"}}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "RobertaTokenizer"}))
    with pytest.raises(UserError, match=r"stock transformers gives other ids from .*tokenizer for \d+ of 42 passages"):
        prepared(tmp_path / "second", text, tokenizer=str(folder))


def test_a_pipeline_that_cannot_be_run_in_fragments_is_refused(tmp_path):
    text = write_documents(tmp_path / "a.jsonl", [" ".join(TEXTS)])
    path = prepared(tmp_path / "first", text, tokenizer_type="bpe").folder / "tokenizer" / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "Prepend", "prepend": "_"}}))
    with pytest.raises(UserError, match="other ids from the tokenizer as it would be saved"):
        prepared(tmp_path / "second", text, tokenizer=str(path))
    with pytest.raises(UserError, match="other ids from the tokenizer as it would be saved"):
        prepared(tmp_path / "third", text, tokenizer=str(path.parent))
    (path.parent / "checkpoint.json").write_text("{}")  # a run that is resumed keeps its tokenizer
    assert prepared(tmp_path / "fourth", text, tokenizer=str(path.parent))


@pytest.mark.parametrize("kind", ["wordpiece", *TYPES])
def test_a_large_corpus_is_checked_whatever_its_tokenizer(kind, tmp_path, monkeypatch):
    compared, compare = [], parity.hold_to_stock
    monkeypatch.setattr(parity, "_LARGE", 0)
    monkeypatch.setattr(
        parity,
        "hold_to_stock",
        lambda ours, stock, *rest: [compared.append(ours == stock), compare(ours, stock, *rest)],
    )
    prepared(tmp_path / "out", write_documents(tmp_path / "a.jsonl", [*TEXTS, " ".join(TEXTS)]), tokenizer_type=kind)
    assert compared == [True]
