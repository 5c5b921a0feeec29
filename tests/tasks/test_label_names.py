"""Labels are text, kept as typed. A file that could be read in two ways gets a question."""

import csv
import io
import json
import random

import pytest

from pretrain.errors import UserError
from pretrain.tasks.read.label_sets import read_label_sets
from pretrain.tasks.read.labelled_tables import read_labelled_table

CODES = ["250.1", "250.10", "0420", "420"]


def table(labels, column="label"):
    file = io.StringIO()
    csv.writer(file).writerows([("text", column), *((f"text {n}", label) for n, label in enumerate(labels))])
    return file.getvalue()


def sets(read, split="train"):
    return [{read.labels[number] for number in own} for own in read.splits[split].targets]


@pytest.mark.parametrize(
    "labels", [CODES, ["250", "250.0"], ["1e3", "1000"], ["250.0", "401.0"], ["CO", "Co"], ["A", "a"], ["ABC1", "Abc1"]]
)
def test_classes_are_kept_as_typed(settings, labels):
    read = read_labelled_table(settings(table(labels * 3), task="classes"))
    assert [read.classes[number] for number in read.splits["test"].targets] == labels * 3


def test_whole_codes_need_no_flag_and_keep_their_zeros(settings):
    assert read_labelled_table(settings(table(["010", "002"] * 2))).classes == ["002", "010"]


def test_the_case_of_a_word_is_no_other_class(settings):
    read = read_labelled_table(settings(table(["Very good", "no", "VERY GOOD", "No"])))
    assert (read.classes, read.splits["train"].targets) == (["no", "Very good"], [1, 0, 1, 0])


@pytest.mark.parametrize("task", [None, "classes"])
@pytest.mark.parametrize("labels", [["0", "1", "0.0", "1.0"], ["1 star", "2 stars", "1 Star", "2 STARS"]])
def test_the_parts_of_a_joined_file_may_spell_a_class_otherwise(settings, labels, task):
    read = read_labelled_table(settings(table(labels), task=task))
    assert (read.classes, read.splits["train"].targets) == (labels[:2], [0, 1, 0, 1])


@pytest.mark.parametrize(("train", "test"), [(["10.0", "11.0"], ["11", "10"]), (["n", "y"], ["Y", "N"])])
def test_another_program_may_have_saved_the_test_file(settings, train, test):
    read = read_labelled_table(settings(table(train), test=table(test)))
    assert (read.classes, read.splits["test"].targets) == (train, [1, 0])


@pytest.mark.parametrize("code", ["250.0", "0401"])
def test_a_new_code_in_the_test_file_is_not_taken_for_a_known_one(settings, code):
    with pytest.raises(UserError, match=f"the class '{code}', which is not among"):
        read_labelled_table(settings(table(["250", "401"]), test=table(["401", code])))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (CODES, "'0420' with a leading zero: pass --task score .* or --task classes"),
        (["250.1", "250.10", "401.9"], "'250.1' and '250.10', which are one number but may be two codes"),
        (["250.1", "401.9", "428.0"] * 4, "only 3 different ones: pass --task score"),
        (["1.1", "1.2", "2.1"] * 4, "only 3 different ones"),
        ([str(18 + 2 * n) for n in range(30)] * 3, "30 different whole numbers, from 18 to 76"),
        (["0420", "420"], "'0420' and '420': pass --task classes"),
        (["CO", "Co"], "'CO' and 'Co': pass --task classes"),
        (["very bad", "very_bad.", "good"], "'very bad' and 'very_bad.': pass --task classes"),
        (["-1", "0", "1", "2"], "-1 beside 0, 1 and 2"),
        (["3", "12", "3,12"], "--task labels if they are lists"),
        (["['a', 'b']", "['a']"], "pass --task labels"),
        *((["red", "blue", f"red{sign}blue"], "pass --task labels if that is several") for sign in "|;,#+/ "),
        (["a#b", "b#c", "a#c"], "'a#b': pass --task labels"),
    ],
)
def test_doubtful_labels_get_a_question_that_a_task_answers(settings, labels, message):
    with pytest.raises(UserError, match=message):
        read_labelled_table(settings(table(labels)))
    assert set(read_labelled_table(settings(table(labels), task="classes")).classes) == set(labels)


@pytest.mark.parametrize(
    "labels",
    [
        ["food#price", "food#taste", "drink#price", "drink#taste", "food"],
        ["good", "very good", "bad", "very bad"],
        ["AGONIST", "INHIBITOR", "AGONIST-INHIBITOR"],
        ["Sci/Tech", "World", "C#", "C", "C++"],
        ["-1", "0", "1"],
        [str(n) for n in range(77)],
        [str(n) for n in range(77) if n % 10],
        ["ARTS", "ARTS & CULTURE", "CULTURE & ARTS"],
        ["Home/Garden", "Home/Kitchen", "Garden/Tools", "Kitchen/Tools"],
        ["[POS]", "[NEG]"],
    ],
)
def test_usual_classes_get_no_question(settings, labels):
    assert sorted(read_labelled_table(settings(table(labels * 3))).classes) == sorted(labels)


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        ("label", ["0.1", "0.10", "0.9"] * 4),
        ("label", ["1", "3.5", "5"] * 4),
        ("label", ["1.33", "2.666667", "4.25"] * 4),
        ("label", ["250.1", "17.25", "401.9"]),
        ("mean_rating", ["3.7", "4.1"] * 4),
        ("score", ["1", "5"] * 4),
    ],
)
def test_usual_scores_get_no_question(settings, column, labels):
    read = read_labelled_table(settings(table(labels, column)))
    assert (read.classes, read.splits["train"].targets) == (None, list(map(float, labels)))


@pytest.mark.parametrize(("column", "flags"), [("score", {}), ("label", {"task": "score"})])
def test_decimal_commas_are_read(settings, column, flags):
    read = read_labelled_table(settings(table(["3,800", "-0,5", "2"], column), **flags))
    assert read.splits["train"].targets == [3.8, -0.5, 2]


@pytest.mark.parametrize("labels", [["1,200", "950"], ["1.200", "0,5"]])
def test_a_comma_that_may_mark_thousands_is_named(settings, labels):
    with pytest.raises(UserError, match="may mark decimals or thousands"):
        read_labelled_table(settings(table(labels), task="score"))


@pytest.mark.parametrize(
    "write", [json.dumps, str, lambda own: f"[{', '.join(own)}]", *(sign.join for sign in [*"|;,#+/ \n", " # "])]
)
def test_lists_of_codes_are_kept_as_typed_under_any_sign(settings, write):
    rng = random.Random(0)
    rows = [rng.sample(CODES, rng.randint(0, 3)) for _ in range(40)]
    read = read_label_sets(settings(table(map(write, rows)), task="labels"))
    assert read.labels == CODES and sets(read) == list(map(set, rows))


def test_a_list_may_mix_words_and_numbers(settings):
    assert sets(read_label_sets(settings(table(["['a b', 3]", "[4, 'c']"])))) == [{"a b", "3"}, {"4", "c"}]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a#b", "c#d"], "if 'a#b' is several labels, put one of those between them"),
        (["clear road", "haze water", ""], "if 'clear road' is several labels"),
        (["a|b", "a;b"], "also holds 'a;b': use one sign"),
    ],
)
def test_a_combination_never_becomes_a_label(settings, labels, message):
    with pytest.raises(UserError, match=message):
        read_label_sets(settings(table(labels), task="labels"))


@pytest.mark.parametrize(
    ("text", "message", "flags"),
    [
        ("text,class,score\na,x,0.9\nb,y,0.8\n", "which of 'score', 'class' holds", {"label_column": "class"}),
        ("text,hypothesis,label\na,b,x\nc,d,y\n", "--text-column 'text' 'hypothesis'", {"text_column": ["text"]}),
        ("text,about,label\na,food,x\na,staff,y\n", "depends on 'about'", {"text_column": ["text", "about"]}),
    ],
)
def test_a_column_that_may_change_the_meaning_gets_a_question(settings, text, message, flags):
    with pytest.raises(UserError, match=message):
        read_labelled_table(settings(text))
    assert read_labelled_table(settings(text, **flags)).classes == ["x", "y"]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("query", lambda n: "NO_QUERY"),
        ("label_text", lambda n: ["no", "yes"][n % 2]),
        ("created", lambda n: f"2020-01-{n}"),
        ("annotator", lambda n: "abc"[n % 3]),
    ],
)
def test_a_column_that_a_model_must_not_read_gets_no_question(settings, name, cell):
    text = f"text,label,{name}\n" + "".join(f"text {n // 3},{n % 2},{cell(n)}\n" for n in range(30))
    assert read_labelled_table(settings(text)).text_columns == ("text",)


def test_a_second_text_may_first_change_late_in_a_sorted_file(settings):
    text = "text,label,claim\n" + "".join(f"text {n},{n % 2},claim {n // 150}\n" for n in range(200))
    with pytest.raises(UserError, match="depends on 'claim'"):
        read_labelled_table(settings(text))


def test_a_row_of_totals_is_no_example(settings):
    for last, targets in (("Total,4.5", [1.5, 3]), ("total,2", [1.5, 3, 2])):
        assert read_labelled_table(settings(f"text,score\na,1.5\nb,3\n{last}\n")).splits["train"].targets == targets


def test_a_header_is_no_example(settings):
    with pytest.raises(UserError, match="begins with the header 'text', 'label': leave out --no-header"):
        read_labelled_table(settings(table("abab"), no_header=True))
