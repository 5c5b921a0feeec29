import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.config.data import CorpusSettings
from pretrain.data import load_tokenizer, read_table
from pretrain.data.read import documents
from pretrain.data.read.find_files import find_files
from pretrain.errors import UserError
from tests.data.corpora import SAMPLES, ids_of, prepared, read, write_documents

TEXTS = [" ".join(text.split()) for text in (SAMPLES / "sentences.txt").read_text("utf-8").split("\n\n")]
LINES = (SAMPLES / "documents.jsonl").read_bytes()


def delimited(separator=",", header=("id", "text"), above="", newline="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=newline).writerows([header, *enumerate(TEXTS)])
    return above + text.getvalue()


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.*")), ids=lambda path: path.name)
def test_every_format_gives_the_same_vocabulary_and_ids(path, tmp_path):
    corpus, reference = prepared(tmp_path / "a", path), prepared(tmp_path / "b", SAMPLES / "sentences.txt")
    assert (corpus.fingerprint, corpus.manifest["tokenizer"]) == (
        reference.fingerprint,
        reference.manifest["tokenizer"],
    )
    assert ids_of(corpus) == [ids.tolist() for ids in load_tokenizer(tmp_path / "a").encode(TEXTS)]


SAVED = {
    "bom-crlf.txt": ("\ufeff" + "\r\n\r\n".join(TEXTS)).encode(),
    "cr.txt": "\r\r".join(TEXTS).encode(),
    "blank-lines.txt": ("\n\n" + "\n \t\n\n\u00a0\n".join(TEXTS) + "\n\n\n").encode(),
    "wiki_00": "\n\n".join(TEXTS).encode(),
    "bom-crlf.csv": ("\ufeff" + delimited(header=("ID", " Text "), newline="\r\n")).encode(),
    "semicolons.CSV": delimited(";").encode(),
    "pipes.csv": delimited("|", above="sep=|\n").encode(),
    "tabs.csv": delimited("\t").encode(),
    "commas.tsv": delimited(",").encode(),
    "title.csv": delimited(above="Exported, today\n,\n\n").encode(),
    "empty-rows.csv": (delimited(newline="\n\n") + ",\n7,\n8\n").encode(),
    "header-again.csv": (delimited() + "id,text\n").encode(),
    "one-column.csv": "\n".join(["text", *TEXTS]).encode(),
    "bom.jsonl": b"\xef\xbb\xbf" + LINES.replace(b'"text"', b'"TEXT"').replace(b"\n", b"\r\n\r\n"),
    "nulls.jsonl": b'{"id": 1}\n{"text": null}\nnull\n{"text": NaN}\n{"text": " "}\n' + LINES,
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "lists.jsonl": "\n".join(json.dumps({"text": text.split(" ", 3)}) for text in TEXTS).encode(),
    "a.jsonl.bz2": bz2.compress(LINES),
    "a.jsonl.xz": lzma.compress(LINES),
    "a.jsonl.zst": pyarrow.compress(LINES, "zstd", asbytes=True),
    "a.jsonl.lz4": pyarrow.compress(LINES, "lz4", asbytes=True),
    "a.tsv.gz": gzip.compress(delimited("\t").encode()),
    "a.parquet.gz": gzip.compress((SAMPLES / "documents.parquet").read_bytes()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name) == TEXTS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_another_encoding_is_refused_until_named(encoding, name, tmp_path):
    (tmp_path / name).write_bytes((delimited() if name == "a.csv" else "\n\n".join(TEXTS)).encode(encoding))
    with pytest.raises(UserError, match=rf"{name}, line \d+ is not utf-8 text.*--encoding"):
        read(tmp_path / name)
    assert read(tmp_path / name, encoding=encoding) == TEXTS


BAD = {
    "empty.txt": (b"", "is empty"),
    "latin.txt": (b"a\nb\ncaf\xe9\n", "line 3 is not utf-8"),
    "wide.txt": ("plain text".encode("utf-16-le"), "--encoding"),
    "cut.jsonl.gz": (gzip.compress(LINES)[:-30], "cannot read"),
    "cut.jsonl.zst": (SAVED["a.jsonl.zst"][:-30], "cannot read"),
    "fake.txt.xz": (b"not compressed at all", "cannot read"),
    "cut.parquet": ((SAMPLES / "documents.parquet").read_bytes()[:-30], "cannot read"),
    "cut.arrow": ((SAMPLES / "documents.arrow").read_bytes()[:-300], "cannot read"),
    "broken.jsonl": (b'{"text": "a"}\n\n{"text": "b\n', "line 3 is not valid JSON"),
    "strings.jsonl": (b'"a"\n', "row 1 is not a JSON object"),
    "nested.jsonl": (b'{"text": {"en": "a"}}\n', "row 1: column 'text' holds"),
    "other.jsonl": (b'{"body": "a"}\n', "no column 'text', only 'body': name one with --text-column"),
    "other.csv": (b"Title\n\nid;body\n1;a\n2;b\n", "only 'id', 'body'"),
    "value.csv": (b"type,body\nimage,a\ntext,b\ntext,c\n", "only 'type', 'body'"),
    "twice.csv": (b"text,Text\na,b\n", "more than one column"),
    "twice.jsonl": (b'{"text": "a", "Text": "b"}\n', "more than one column"),
    "commas.csv": (b"id,text\n1,a\n2,b, and c\n", "line 3: 3 cells under a header of 2"),
    "quote.csv": (b'id,text\n1,"a\n2,b\n', "line 2: unexpected end of data"),
    "books.zip": (b"PK", "unpack it"),
    "book.pdf": (b"%PDF", "not plain text"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_the_cause(name, tmp_path):
    content, cause = BAD[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause) as caught:
        read(tmp_path / name)
    assert name in str(caught.value) and "\n" not in str(caught.value)


def test_stray_quotes_in_glue_style_tsv_stay_text(tmp_path):
    for rows in (['" an open quote', "plain", 'and "this" one'], ['"opens', "plain", 'closes"']):
        (tmp_path / "a.tsv").write_text("Sentence\tlabel\n" + "".join(f"{row}\t1\n" for row in rows))
        assert list(read_table(tmp_path / "a.tsv")) == [{"sentence": row, "label": "1"} for row in rows]


def test_quoted_tsv_keeps_its_line_breaks(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"two\nlines, ""quoted"""\n')
    assert list(read_table(tmp_path / "a.tsv", ["TEXT"])) == [{"text": 'two\nlines, "quoted"'}]


def test_the_header_is_found_without_knowing_its_names(tmp_path):
    (tmp_path / "a.csv").write_text(delimited(";", above="My table;\n\n"), "utf-8")
    assert list(read_table(tmp_path / "a.csv")) == [{"id": str(n), "text": text} for n, text in enumerate(TEXTS)]


def test_columnar_files_with_nulls_and_another_case(tmp_path):
    table = pyarrow.table({"Body": [None, *TEXTS, ""], "other": range(len(TEXTS) + 2)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    pyarrow.feather.write_feather(table, tmp_path / "a.feather", chunksize=3)
    for name in ("a.parquet", "a.feather"):
        assert read(tmp_path / name, text_column="BODY") == TEXTS
        with pytest.raises(UserError, match="only 'body', 'other'"):
            read(tmp_path / name)
    manifest = prepared(tmp_path / "out", tmp_path / "a.parquet", text_column="body").manifest
    assert (manifest["documents"], manifest["empty_rows"]) == (len(TEXTS), 2)


def test_half_an_emoji_does_not_stop_a_corpus(tmp_path):
    assert read(write_documents(tmp_path / "a.jsonl", ["cut \ud83d off"])) == ["cut \ufffd off"]


def test_datasets_saved_to_disk_or_named_on_the_hub(tmp_path, monkeypatch):
    import datasets

    train, test = (datasets.Dataset.from_dict({"text": texts}) for texts in (TEXTS, ["Not this."]))
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "saved", num_shards={"train": 3})
    assert read(tmp_path / "saved") == read(tmp_path / "saved" / "train") == TEXTS

    # A local repository stands in for the hub's; `datasets` builds both in the same way.
    repository, real = tmp_path / "repository", datasets.load_dataset
    repository.mkdir()
    write_documents(repository / "train.jsonl", TEXTS)
    write_documents(repository / "test.jsonl", ["Not this."])

    def load_dataset(name, config, split):
        if name != "someone/stories":
            raise FileNotFoundError("no such dataset\nat all")
        return real(str(repository), config, split=split, cache_dir=str(tmp_path / "hub"))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("someone/stories") == read("hf:someone/stories") == TEXTS
    assert read("hf:someone/stories:default:test") == ["Not this."]
    with pytest.raises(UserError, match=r"someone/else: no such file or folder.*no such dataset\)"):
        read("someone/else")


def test_folders_and_globs_give_text_files_in_order(tmp_path):
    for name in ("b/2.txt", "b/1.txt", "a [1].txt", ".git/x", "README.md", "cover.png", "cache/CACHEDIR.TAG"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "empty.txt").touch()
    prepared(tmp_path / "prepared", tmp_path)
    assert read(tmp_path) == ["a [1].txt", "b/1.txt", "b/2.txt"]
    assert read(tmp_path / "**" / "?.txt") == ["b/1.txt", "b/2.txt"]
    assert read(tmp_path / "a [1].txt") == ["a [1].txt"]
    with pytest.raises(UserError, match="no such file or folder"):
        read(tmp_path / "*.csv")


@given(
    text=st.lists(st.sampled_from(["a", "bc", "。", " ", "\t", "\n", "\n", "\u2028"]), max_size=60).map("".join),
    block=st.integers(1, 9),
    document_break=st.sampled_from(["blank-line", "line", "file"]),
)
def test_documents_do_not_depend_on_where_blocks_end(tmp_path_factory, text, block, document_break):
    path = tmp_path_factory.getbasetemp() / "blocks.txt"
    path.write_text(text + "z", "utf-8")
    expected = [[]]
    for line in (text + "z").split("\n"):
        expected[-1] += line.split()
        if document_break == "line" or (document_break == "blank-line" and not line.split()):
            expected.append([])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "BLOCK", block)
        patch.setattr(documents, "_FRAGMENT", 5)
        assert read(path, document_break=document_break) == [" ".join(words) for words in expected if words]


@pytest.mark.parametrize(
    "text", ["many words on one line. " * 60_000, "没有空格的一行文字。" * 3000], ids=["spaces", "none"]
)
def test_one_huge_line_is_read_in_small_fragments_and_loses_nothing(text, tmp_path):
    (tmp_path / "a.txt").write_text(text, "utf-8")
    for path in (tmp_path / "a.txt", write_documents(tmp_path / "a.jsonl", [text])):
        fragments = list(documents.read_fragments(find_files(str(path)), CorpusSettings()))
        assert max(len(fragment) for fragment, _ in fragments) <= 4096
        assert "".join(fragment for fragment, _ in fragments) == text.strip()


def test_the_built_in_text_repeats_no_paragraph():
    text = " ".join(documents.built_in_documents())
    assert text.count("The standard type hierarchy Below is a list") == 1
    assert text.count("is used for repeated execution as long as") == 1
