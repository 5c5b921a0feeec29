"""Comments, marks after the type, and several columns of tags."""

import logging

import pytest

from pretrain.errors import UserError
from pretrain.tasks.read.tagged_sentences import looks_tagged, read_tagged_sentences

WORDS = ["Ida", "Lund", "left", "Bergen", "."]
TAGS = ["B-PER", "I-PER", "O", "B-LOC", "O"]
INNER = ["O", "B-LOC", "O", "O", "O"]
CHUNKS = ["B-NP", "I-NP", "B-VP", "B-NP", "O"]
NUMBERS = "12345"


def conll(*columns, above="", separator="\t"):
    return (above + "".join(f"{separator.join(row)}\n" for row in zip(*columns, strict=True)) + "\n") * 3


@pytest.fixture
def read(settings):
    def read(text, **flags):
        given = settings(text, ".conll", **flags)
        assert looks_tagged(given.train, given)
        train = read_tagged_sentences(given)[0]["train"]
        return train.inputs, train.targets

    return read


@pytest.mark.parametrize(
    "text",
    [
        conll(WORDS, ["PER-B", "PER-I", "O", "LOC-B", "O"]),
        conll(WORDS, ["PER_B", "PER_I", "O", "LOC_B", "O"]),
        conll(WORDS, ["B:PER", "I:PER", "O", "B:LOC", "O"]),
        conll(WORDS, "_" * 5, "_" * 5, TAGS, above="# id 7\tdomain=en\n", separator=" "),
        conll(WORDS, TAGS, above="# id 7\tdomain=en\n"),
        conll(WORDS, TAGS, above="# first\n", separator=" "),
        conll(NUMBERS, WORDS, TAGS, above="#\tnews\t[2020]\n"),
        conll(WORDS, TAGS, above="-DOCSTART- -X- O O\n\n"),
        conll(WORDS, TAGS, above="-DOCSTART- -X- O O\n"),
        conll(WORDS, ["NN"] * 5, CHUNKS, TAGS, separator=" "),
        "Word\tKind\n" + conll(WORDS, TAGS),
        "token\tner\tinner\n" + conll(WORDS, TAGS, INNER),
    ],
)
def test_every_layout_gives_the_same_entities(read, text):
    assert read(text) == ([WORDS] * 3, [TAGS] * 3)


@pytest.mark.parametrize(("word", "tag"), [("#", "O"), ("#", "B-RANK"), ("#oslo", "B-LOC")])
def test_a_sentence_may_begin_with_a_hash(read, word, tag):
    assert read(conll(WORDS, TAGS, above=f"{word}\t{tag}\n")) == ([[word, *WORDS]] * 3, [[tag, *TAGS]] * 3)


def test_types_that_are_codes_are_kept_as_typed(read):
    tags = ["B-CO", "B-Co", "O", "B-0420", "B-420"]
    assert read(conll(WORDS, tags))[1] == [tags] * 3


@pytest.mark.parametrize(
    ("text", "column"),
    [
        (conll(NUMBERS, WORDS, TAGS, INNER, above="#\tnews\t[2020]\n"), "3"),
        (conll(NUMBERS, WORDS, TAGS, "O" * 5), "3"),
        (conll(WORDS, TAGS, CHUNKS), "2"),
        ("word\touter\tinner\n" + conll(WORDS, TAGS, INNER), "outer"),
        ("word\tne\tpos\n" + conll(WORDS, TAGS, ["NN", "NN", "VB", "NN", "."]), "ne"),
    ],
)
def test_another_column_of_tags_gets_a_question_with_its_answer(read, text, column):
    with pytest.raises(UserError, match=f"as in --label-column {column}$"):
        read(text)
    assert read(text, label_column=column) == ([WORDS] * 3, [TAGS] * 3)


def test_a_table_of_texts_is_not_read_as_words(settings):
    with pytest.raises(UserError, match="has a text in each row, and not a word"):
        read_tagged_sentences(settings("text,tags\nIda left,B-PER O\nfor Bergen,O B-LOC\n", task="tags"))


def test_unused_columns_are_named(read, caplog):
    caplog.set_level(logging.INFO)
    read(conll(NUMBERS, WORDS, TAGS, INNER), label_column="3")
    read("word\tpos\ttag\n" + conll(WORDS, ["NN"] * 5, TAGS))
    assert "train.conll: '4'\n" in caplog.text and "train.conll: 'pos'\n" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (conll(["story1"] * 5, WORDS, TAGS), "repeats 'story1' as if that named a document"),
        (conll(WORDS, TAGS).replace("left\tO", "#left", 1), "line 3: '#left' has 1 of the 2 columns"),
        (conll(WORDS, TAGS).replace("I-PER", "I-PER|B-LOC"), "line 2: .* is several tags"),
        (conll(WORDS, ["PER-B", "PER-I", "O", "LOC", "O"]), "line 4: the tag 'LOC' is neither O nor like PER-B"),
    ],
)
def test_what_would_be_misread_is_refused(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)
