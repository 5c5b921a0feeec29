"""Reading words and their tags from users' files."""

import json

import pytest

from pretrain.commands.finetune import FinetuneSettings
from pretrain.errors import UserError
from pretrain.tasks.read.tagged_sentences import looks_tagged, read_tagged_sentences

WORDS = [["Ann", "Lee", ",", '"', "#", "#rome"], ["Rome", "sleeps", "text"]]
TAGS = [["B-PER", "I-PER", "O", "O", "O", "B-LOC"], ["B-LOC", "O", "O"]]


def lines(row, between="\n", tags=TAGS):
    blocks = (
        "".join(f"{row(number, word, tag)}\n" for number, (word, tag) in enumerate(zip(*pair, strict=True), 1))
        for pair in zip(WORDS, tags, strict=True)
    )
    return between.join(blocks)


def quoted(word):
    return '"' + word.replace('"', '""') + '"' if word in ',"' else word


PLAIN = lines(lambda n, word, tag: f"{word}\t{tag}")
CONLL_U = "# sent_id = 1\n1-2\tAnnLee" + "\t_" * 8 + "\n"
CONLL_U += lines(lambda n, word, tag: f"{n}\t{word}\t_\t{tag}" + "\t_" * 6, "\n# text = Rome sleeps\n")
LISTS = [
    {"id": "1", "tokens": words, "pos_tags": words, "ner_tags": tags} for words, tags in zip(WORDS, TAGS, strict=True)
]


@pytest.fixture
def settings(tmp_path):
    def settings(name, text, **flags):
        (path := tmp_path / name).write_bytes(text.encode())
        return FinetuneSettings(model="any", train=path, test=path, **flags)

    return settings


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.tsv", PLAIN),
        ("windows.txt", "\ufeff" + PLAIN.replace("\n", "\r\n") + "\r\n\r\n"),
        ("tab-between.conll", PLAIN.replace("\n\n", "\n\t\n")),
        ("header.tsv", f"text\tlabel\n{PLAIN}"),
        ("title.tsv", f"Our entities\n\nToken\tNER\n{PLAIN}"),
        ("joined.tsv", f"word\ttag\n{PLAIN}".replace("\n\n", "\n\nword\ttag\n")),
        ("case.tsv", PLAIN.replace("I-PER", "i_per").replace("sleeps\tO", "sleeps\to")),
        ("eng.train", "-DOCSTART- -X- -X- O\n\n" + lines(lambda n, word, tag: f"{word} NN  I-NP {tag}")),
        ("numbered.iob2", "# from\ta\tbook\t!\n" + lines(lambda n, word, tag: f"{n}\t{word}\t{tag}")),
        ("tree.conllu", CONLL_U),
        ("sheet.csv", "Word,Tag\n" + lines(lambda n, word, tag: f"{quoted(word)},{tag}", ",\n")),
        ("sheet.tsv", lines(lambda n, word, tag: f"{quoted(word)}\t{tag}")),
        ("german.csv", lines(lambda n, word, tag: f"{quoted(word)};{tag}", ";\n")),
        ("ids.csv", "Sentence #,Word,POS,Tag\n" + lines(lambda n, w, tag: f"{w * (n == 1)},{quoted(w)},NN,{tag}", "")),
        ("gaps.tsv", "sent_id\tword\ttag\n" + lines(lambda n, w, tag: f"{w * (n == 1)}\t{w}\t{tag}" + "\n" * (n == 2))),
        ("hub.jsonl", "".join(f"{json.dumps(row)}\n" for row in LISTS)),
        ("array.json", json.dumps(LISTS)),
    ],
)
def test_every_layout_gives_the_same_sentences_with_no_flag(settings, name, text):
    given = settings(name, text)
    train = read_tagged_sentences(given)[0]["train"]
    assert looks_tagged(given.train, given) and (train.inputs, train.targets) == (WORDS, TAGS)


def test_columns_are_chosen_by_number_or_name(settings):
    text = lines(lambda n, word, tag: f"x\t{tag}\t{word}\ty")
    for given in (
        settings("a.txt", text, text_column=["3"], label_column="2"),
        settings("b.txt", f"a\tMarke\tWort\tb\n{text}", text_column=["wort"], label_column="MARKE"),
        settings("c.conllu", CONLL_U, text_column=["form"], label_column="upos"),
    ):
        train = read_tagged_sentences(given)[0]["train"]
        assert looks_tagged(given.train, given) and (train.inputs, train.targets) == (WORDS, TAGS)


def test_numbers_for_tags_need_their_names(settings):
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    text = json.dumps([row | {"ner_tags": [names.index(tag) for tag in row["ner_tags"]]} for row in LISTS])
    assert read_tagged_sentences(settings("a.json", text, tag_names=names))[0]["test"].targets == TAGS
    with pytest.raises(UserError, match="as in --tag-names"):
        read_tagged_sentences(settings("a.json", text))
    with pytest.raises(UserError, match="row 1: --tag-names names the numbers 0 to 2, but a tag is '3'"):
        read_tagged_sentences(settings("a.json", text, tag_names=names[:3]))


def test_plain_tags_are_told_by_the_empty_lines(settings):
    tags = [["PROPN", "PROPN", "PUNCT", "PUNCT", "SYM", "X"], ["PROPN", "VERB", "NOUN"]]
    given = settings("pos.txt", lines(lambda n, word, tag: f"{word} {tag}", tags=tags))
    splits, has_prefixes = read_tagged_sentences(given)
    assert looks_tagged(given.train, given) and splits["train"].targets == tags and not has_prefixes


@pytest.mark.parametrize(
    "text",
    [
        "sentence\tlabel\nit is good\t1\nit is bad\t0\n\nso so\t0\nfine then\t1\n",
        "sequence\tlabel\nMKV\t1\nMAL\t0\nMKK\t1\n\n\n",
        "sequence\tlabel\n\nMKV\t1\n\nMAL\t0\n\nMKK\t1\n",
        "text\tlabel\nMKV\t1\nMAL\t0\n\nMKK\t1\nMLL\t0\n",
        "id\tmood\ttweet\n1\tbad\tit is so\n2\tgood\tand so on\n\n3\tbad\tit is\n4\tgood\tall done\n",
        "Reviews\n\nword\tlabel\ngood\t1\nbad\t0\nfine\t1\n",
    ],
)
def test_tables_of_texts_are_not_taken_for_tags(settings, text):
    given = settings("table.tsv", text)
    assert not looks_tagged(given.train, given)


@pytest.mark.parametrize(
    ("name", "text", "flags", "message"),
    [
        ("a.tsv", PLAIN.replace("Lee\tI-PER", "Lee"), {}, "line 2: 'Lee' has 1 of the 2 columns"),
        ("a.tsv", PLAIN.replace("sleeps\tO", "sleeps\t0"), {}, "line 9: the tag '0' is neither O nor like B-PER"),
        ("a.tsv", PLAIN, {"label_column": "3"}, "--label-column 3: the columns of .* are 1 to 2"),
        ("a.tsv", PLAIN, {"text_column": ["1", "2"]}, "takes one --text-column"),
        ("a.tsv", "a\tO\nb\tO\n", {}, "nothing to learn"),
        ("a.tsv", "a\nb\n", {}, "a word and its tag on each line"),
        ("a.tsv", lines(lambda n, word, tag: f"{tag}\t{word}"), {}, "column 1 looks like them"),
        ("a.tsv", lines(lambda n, word, tag: f"{word}\t{tag}\t{n}"), {}, "column 2 looks like them"),
        ("a.tsv", "\n\n", {}, "has no examples"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', {}, "row 1: tokens and tags must be lists of the same"),
        ("a.jsonl", '{"tokens": ["a"], "x": ["O"]}', {}, "say which holds the lists of tags"),
    ],
)
def test_what_is_unclear_is_refused(settings, name, text, flags, message):
    with pytest.raises(UserError, match=message):
        read_tagged_sentences(settings(name, text, **flags))
