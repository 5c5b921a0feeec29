import textwrap

import numpy as np
import pytest

from tests.data.corpora import (
    CLS,
    FIRST_WORD,
    MASK,
    SEP,
    SPECIALS,
    STOP,
    epoch,
    held_out,
    load,
    numbered,
    prose,
    sequences,
    unmasked,
    words_in,
    write_documents,
    write_vocabulary,
)


def pairs(data, epochs):
    """The two segments and the label of every sequence."""
    for batch in (epoch(data, number) for number in range(epochs)):
        for ids, label in zip(unmasked(batch), batch.pair_labels, strict=True):
            middle = ids.index(SEP)
            yield ids[1:middle], ids[middle + 1 : -1], label


@pytest.mark.parametrize(
    "lengths", [[3000], [500] * 6, [*range(1, 70)], [3000, 2]], ids=["one", "long", "mixed", "lopsided"]
)
def test_labels_tell_the_truth_and_are_balanced(lengths, tmp_path):
    data = load(**numbered(tmp_path, lengths)[0], max_seq_length=32)
    document, held = np.repeat(np.arange(len(lengths)), lengths), set(words_in(held_out(data)))
    labels = []
    for first, second, label in pairs(data, 10):
        assert first and len(first) + len(second) <= 29 and not held & {*first, *second}
        if second:
            assert len(set(document[np.array(second) - FIRST_WORD])) == 1
            assert label == (second[0] != first[-1] + 1)
            if label and document[first[0] - FIRST_WORD] == document[second[0] - FIRST_WORD]:
                assert abs(second[0] - first[-1]) > 32
            labels.append(label)
    assert np.mean(labels) == pytest.approx(0.5, abs=0.05)


def test_token_types_and_positions_are_berts(tmp_path):
    data = load(**numbered(tmp_path, range(1, 60))[0], max_seq_length=32)
    for ids, types, positions, _, _ in sequences([epoch(data)]):
        first = ids.index(SEP) + 1
        assert (ids[0], ids[-1]) == (CLS, SEP) and positions == list(range(len(ids)))
        assert types == [0] * first + [1] * (len(ids) - first)


def test_pairs_split_at_sentences_and_their_shape_does_not_give_the_label_away(tmp_path):
    data = load(**numbered(tmp_path, [700] * 20, stop_every=7)[0], max_seq_length=64)
    rows = [row for row in pairs(data, 6) if len(row[0]) + len(row[1]) > 20]
    assert all(first[-1] == STOP for first, _, _ in rows)
    starts = [(second[0] - FIRST_WORD) % 7 == 0 for _, second, _ in rows]
    assert np.mean(starts) > 0.99
    others = [
        (first[0] - FIRST_WORD) // 700 != (second[0] - FIRST_WORD) // 700
        for first, second, label in rows
        if label and first[0] != STOP
    ]
    assert np.mean(others) > 0.99
    shapes = np.array([(len(first) + len(second) == 61, second[-1] == STOP, label) for first, second, label in rows])
    true, random = (shapes[shapes[:, 2] == label, :2].mean(axis=0) for label in (0, 1))
    assert np.abs(true - random).max() < 0.08
    assert len({len(first) for first, _, _ in rows if first[0] == rows[0][0][0]}) > 1


def test_a_true_continuation_from_a_copy_is_not_called_random(tmp_path):
    texts = [f"{opening} went home. Then it rained." for opening in ("He", "She", "They", "We", "You", "It")] * 20
    for length in (16, 64):  # alone in a sample, and packed
        data = load(data=(write_documents(tmp_path / "a.jsonl", texts),), max_seq_length=length)
        assert not any(label for _, _, label in pairs(data, 3))


def test_hard_wrapped_prose_is_not_split_at_its_margin(tmp_path):
    documents = prose(40)
    (tmp_path / "wrapped.txt").write_text("\n\n".join(textwrap.fill(text, 30) for text in documents), "utf-8")
    wrapped = load(data=(str(tmp_path / "wrapped.txt"),), max_seq_length=512, held_out_share=0.001)
    assert (
        wrapped.fingerprint
        == load(data=(write_documents(tmp_path / "a.jsonl", documents),), held_out_share=0.001).fingerprint
    )
    assert {wrapped.tokenizer.token(first[-1]) for first, _, _ in pairs(wrapped, 3)} == {"."}


def test_chinese_splits_at_its_own_full_stop(tmp_path):
    texts = [f"今天是第{number}天。我们去公园散步！明天再来。" for number in range(40)]
    data = load(data=(write_documents(tmp_path / "a.jsonl", texts),))
    assert {data.tokenizer.token(first[-1]) for first, _, _ in pairs(data, 2)} == {"。", "！"}


@pytest.mark.parametrize("shape", ["sentences", "headings", "paragraphs"])
def test_documents_too_short_to_pair_bring_a_warning(shape, tmp_path, caplog):
    joint = "\n\n = A heading = \n\n" if shape == "headings" else "\n\n"
    text = joint.join(prose(30))
    (tmp_path / "a.txt").write_text(text.replace(". ", ".\n\n") if shape == "sentences" else text, "utf-8")
    for remedy in ({"document_break": "file"}, {"objective": "mlm"}):
        load(data=(str(tmp_path / "a.txt"),), **remedy)
    assert not caplog.text
    load(data=(str(tmp_path / "a.txt"),))
    assert ("--document-break" in caplog.text) == (shape != "paragraphs")


@pytest.mark.parametrize("rate", [0.15, 0.4])
def test_masks_follow_berts_shares(rate, tmp_path):
    data = load(**numbered(tmp_path, [1000] * 8)[0], mask_rate=rate, objective="mlm")
    batch = data.batches(0, 1000, 0, 1, 1)[0]
    shown, labels = batch.input_ids[batch.targets], batch.labels
    assert len(labels) / len(words_in([batch])) == pytest.approx(rate, abs=0.005)
    assert np.mean(shown == MASK) == pytest.approx(0.8, abs=0.01)
    assert np.mean(shown == labels) == pytest.approx(0.1, abs=0.01)
    assert len(set(shown[(shown != MASK) & (shown != labels)])) > 1000
    assert np.count_nonzero(batch.input_ids == MASK) == np.count_nonzero(shown == MASK)
    by_position = np.bincount(batch.position_ids[batch.targets])[1:100]
    assert by_position.max() < 1.6 * by_position.min()


def test_special_tokens_are_never_targets_or_replacements(tmp_path):
    tokenizer = write_vocabulary(tmp_path / "vocab.txt", ["a", "b"])
    texts = [f"{'a b ' * number} unknown b" for number in range(1, 40)]
    batch = load(data=(write_documents(tmp_path / "a.jsonl", texts),), tokenizer=tokenizer).batches(0, 500, 0, 1, 1)[0]
    assert set(batch.labels) == {5, 6} and set(batch.input_ids[batch.targets]) == {MASK, 5, 6}


@pytest.mark.parametrize("whole_words", [False, True])
def test_a_micro_batch_may_have_no_target(whole_words, tmp_path):
    tokenizer = write_vocabulary(tmp_path / "vocab.txt", ["a"])
    path = write_documents(tmp_path / "a.jsonl", ["? " * 120, "a " * 600])
    data = load(data=(path,), tokenizer=tokenizer, max_seq_length=32, objective="mlm", whole_word_masking=whole_words)
    parts = data.batches(0, data.samples_per_epoch, 0, 1, data.samples_per_epoch)
    assert any(part.tokens and not len(part.labels) for part in parts)
    assert all(bool(len(part.labels)) == (len(SPECIALS) in words_in([part])) for part in parts)


@pytest.mark.parametrize("whole_words", [False, True])
def test_whole_word_masking(whole_words, tmp_path):
    path = write_documents(tmp_path / "a.jsonl", prose(200))
    data = load(data=(path,), vocab_size=150, whole_word_masking=whole_words)
    batch = epoch(data)
    chosen = np.isin(np.arange(batch.tokens), batch.targets)
    tokens = [data.tokenizer.token(each) for ids in unmasked(batch) for each in ids]
    inside = [n for n, token in enumerate(tokens) if token.startswith("##") and tokens[n - 1] not in SPECIALS]
    assert len(inside) > 1000 and all(chosen[n] == chosen[n - 1] for n in inside) == whole_words
    assert chosen.sum() / len(words_in([batch])) == pytest.approx(0.15, abs=0.007)


def test_short_sequences_come_at_the_share_asked_for(tmp_path):
    settings = numbered(tmp_path, [60] * 100)[0] | {"max_seq_length": 63, "short_sequence_share": 0.1}
    data = load(**settings)
    sizes = np.diff(data.batches(0, 3000, 0, 1, 1)[0].offsets)
    whole = np.diff(load(**settings | {"objective": "mlm", "max_seq_length": 62}).batches(0, 3000, 0, 1, 1)[0].offsets)
    assert np.mean(whole < 62) == pytest.approx(0.1, abs=0.02) and whole.min() == 4 and sizes.min() == 5
