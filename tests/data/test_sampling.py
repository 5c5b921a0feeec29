import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.config.data import DataSettings
from pretrain.data import load_eval_set, prefetch
from pretrain.data.arrays import draw, permute
from pretrain.data.sampling import packing
from pretrain.errors import UserError
from pretrain.parallel import Group
from tests.data.corpora import (
    CLS,
    MASK,
    SEP,
    epoch,
    held_out,
    load,
    numbered,
    prose,
    sequences,
    spell,
    unmasked,
    words_in,
    write_documents,
)
from tests.helpers import shared

LENGTHS = [1, 2, 3, 300, 30, 29, 31, 61, *range(4, 40), 1, 700]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("numbered"), LENGTHS)[0]


@pytest.fixture(scope="module", params=["mlm", "mlm+nsp"])
def data(request, tmp_path_factory):
    path = write_documents(tmp_path_factory.mktemp("prose") / "a.jsonl", [*prose(100), "a", "the end."])
    options = {"whole_word_masking": True, "short_sequence_share": 0.1, "vocab_size": 150, "max_seq_length": 64}
    return load(data=(path,), objective=request.param, **options)


@pytest.fixture(scope="module")
def plain(corpus):
    return load(**corpus, objective="mlm", max_seq_length=32)


def test_the_generator_is_splitmix64():
    assert draw(1234567, np.arange(3)).tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@given(count=st.integers(1, 3000), key=st.integers(0, 2**64 - 1))
def test_permute_is_a_permutation(count, key):
    assert sorted(permute(np.arange(count), count, np.full(count, key, np.uint64))) == list(range(count))


def test_neighbours_in_the_stream_are_far_apart_in_a_huge_corpus():
    order = permute(np.arange(20_000), 10**12, np.zeros(20_000, np.uint64)) / 10**12
    assert np.histogram(order, 10, (0, 1))[0].min() > 1850
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.03


@given(batch=st.integers(1, 40), size=st.integers(1, 9), number=st.sampled_from([0, 1, 10**9]))
def test_each_sample_comes_once_an_epoch_on_any_ranks(plain, batch, size, number):
    count, seen = plain.samples_per_epoch, Counter()
    first, last = number * count, (number + 1) * count
    for step in range(first // batch, (last - 1) // batch + 1):
        rows = [
            ids for rank in range(size) for part in plain.batches(step, batch, rank, size, 1) for ids in unmasked(part)
        ]
        seen.update(map(tuple, rows))
    # The first and last steps reach into the neighbouring epochs.
    for position in [*range(first // batch * batch, first), *range(last, -(-last // batch) * batch)]:
        seen.subtract(map(tuple, unmasked(plain.batches(position, 1, 0, 1, 1)[0])))
    assert +seen == Counter(map(tuple, unmasked(epoch(plain)))) and max(seen.values()) == 1


@given(step=st.integers(0, 10**7), batch=st.integers(1, 30), size=st.integers(1, 8), micro=st.integers(1, 4))
def test_ranks_and_micro_batches_only_split_the_work(data, step, batch, size, micro):
    ranks = [data.batches(step, batch, rank, size, micro) for rank in range(size)]
    assert all(len(each) == micro for each in ranks)
    parts = [part for each in ranks for part in each]
    assert sequences(parts) == sequences(data.batches(step, batch, 0, 1, 1))
    assert max(part.tokens for part in parts) <= -(-batch // (size * micro)) * 64
    for part in parts:
        assert all(array.dtype == np.int64 for array in vars(part).values())
        assert part.offsets[0] == 0 and part.offsets[-1] == part.tokens and (np.diff(part.targets) > 0).all()


def test_seed_and_epoch_change_order_and_masks(corpus, plain):
    reseeded = load(**corpus, objective="mlm", max_seq_length=32, seed=1)
    for other in (epoch(plain, 1), epoch(reseeded)):
        assert unmasked(other) != unmasked(epoch(plain)) and sorted(unmasked(other)) == sorted(unmasked(epoch(plain)))
        assert np.mean([row in sequences([other]) for row in sequences([epoch(plain)])]) < 0.25
    assert sequences(held_out(reseeded)) == sequences(held_out(plain))


@pytest.mark.parametrize("length", [8, 32, 33, 512])
def test_no_text_is_lost_and_none_is_on_both_sides(corpus, plain, length, monkeypatch):
    monkeypatch.setattr(packing, "_BLOCK", 11)
    data = load(**corpus, objective="mlm", max_seq_length=length)
    training, held = words_in([epoch(data)]), words_in(held_out(data))
    assert sorted(training + held) == list(range(6, 6 + sum(LENGTHS)))
    assert held == words_in(held_out(plain))
    assert data.tokens == len(training) and np.flatnonzero(data.token_counts).tolist() == training
    document = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
    assert data.documents == len(set(document[np.array(training) - 6]))
    for first, *words, last in unmasked(epoch(data)):
        assert (first, last) == (CLS, SEP) and words == list(range(words[0], words[-1] + 1))
        assert document[words[0] - 6] == document[words[-1] - 6] and len(words) <= length - 2
    assert all(row[2] == list(range(len(row[2]))) and not any(row[1]) for row in sequences([epoch(data)]))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=200))
def test_packing_is_first_fit_decreasing(sizes):
    order, counts = packing.pack(np.array(sizes), 40)
    bins = []
    for size in sorted(sizes, reverse=True):
        if not (home := next((each for each in bins if sum(each) + size <= 40), [])):
            bins.append(home)
        home.append(size)
    assert sorted(order) == list(range(len(sizes)))
    assert sorted(each.tolist() for each in np.split(np.array(sizes)[order], np.cumsum(counts)[:-1])) == sorted(bins)


@pytest.mark.parametrize(("objective", "balance"), [("mlm", 0.95), ("mlm+nsp", 0.9)])
def test_short_sentences_fill_every_step_and_rank(objective, balance):
    data = load(data=(str(shared("data/sst-2/train.tsv")),), text_column="sentence", objective=objective)
    tokens = np.array([[data.batches(step, 32, rank, 4, 1)[0].tokens for rank in range(4)] for step in range(50)])
    assert (tokens.sum(axis=1) >= 0.95 * 32 * 128).all()
    assert (tokens.min(axis=1) >= balance * tokens.max(axis=1)).all()


@pytest.mark.parametrize("lengths", [[40_000], [4000] * 10, [20] * 2000], ids=["one", "books", "short"])
def test_the_held_out_share_is_small_and_spread(lengths, tmp_path):
    held = np.array(words_in(held_out(load(**numbered(tmp_path, lengths)[0], objective="mlm"))))
    assert 0.05 <= len(held) / 40_000 < 0.06
    assert len(set(held // 4000)) >= 4


@pytest.mark.parametrize("texts", [["Hello"], ["Just one sentence here."], ["The same. Once more."] * 50])
def test_the_smallest_corpora_still_train_and_evaluate(texts, tmp_path):
    data = load(data=(write_documents(tmp_path / "a.jsonl", texts),))
    assert len(data.batches(0, 4, 0, 1, 1)[0].labels) >= 4 and len(held_out(data)[0].labels)


def test_copies_of_a_held_out_document_leave_training(tmp_path):
    settings, documents = numbered(tmp_path, [20] * 100)
    copies = write_documents(tmp_path / "copies.jsonl", [spell(ids) for ids in documents * 2])
    data = load(**settings | {"data": (*settings["data"], copies)}, objective="mlm")
    held = words_in(held_out(data))
    assert len(held) == len(set(held)) == 100 and not set(held) & set(words_in([epoch(data)]))


def test_eval_data_gives_named_sets_and_leaves_training(tmp_path):
    settings, documents = numbered(tmp_path, [50] * 10)
    (tmp_path / "other").mkdir()
    first = write_documents(tmp_path / "dev.set.jsonl", map(spell, documents[:2]))
    write_documents(tmp_path / "other" / "a.jsonl", map(spell, documents[5:6]))
    data = load(**settings, eval_data=(first, str(tmp_path / "other" / "*.jsonl"), first), objective="mlm")
    assert list(data.eval_sets) == ["dev", "other", "dev-2"]
    assert words_in(held_out(data, "other")) == documents[5].tolist()
    assert words_in([epoch(data)]) == np.concatenate(documents[2:5] + documents[6:]).tolist()
    assert (data.documents, data.tokens) == (7, 350)
    with pytest.raises(UserError, match="nothing to train on"):
        load(**settings, eval_data=settings["data"])
    _, everything = load_eval_set(DataSettings(**settings, objective="mlm"), Group())
    assert words_in(everything.batches(0, 1, 3)) == np.concatenate(documents).tolist()


@given(size=st.integers(1, 9), batch_size=st.integers(1, 5), limit=st.none() | st.integers(1, 12))
def test_evaluation_is_the_same_however_it_is_split(data, size, batch_size, limit):
    held = data.eval_sets["held-out"]
    parts = [part for rank in range(size) for part in held.batches(rank, size, batch_size, limit)]
    assert sequences(parts) == sequences(held.batches(0, 1, 1000, limit))
    assert all(row in sequences(held_out(data)) for row in sequences(parts))
    assert len(list(held.batches(0, 1, 1, limit))) == min(limit or held.samples, held.samples)
    assert all((part.input_ids[part.targets] == MASK).all() for part in parts)


def test_sources_mix_by_weight_and_each_is_used_evenly(tmp_path):
    settings, documents = numbered(tmp_path, [30] * 100)
    paths = [
        write_documents(tmp_path / f"{n}.jsonl", map(spell, part))
        for n, part in enumerate([documents[:90], documents[90:]])
    ]
    settings |= {"data": tuple(paths), "objective": "mlm", "max_seq_length": 32}
    data = load(**settings, data_weights=(1, 3))
    seen = Counter(ids[1] for number in range(8) for ids in unmasked(epoch(data, number)))
    large, small = ([n for word, n in seen.items() if (word >= documents[90][0]) == side] for side in (False, True))
    assert sum(small) / seen.total() == pytest.approx(0.75, abs=0.01)
    assert len(seen) == data.documents and np.ptp(large) <= 1 and np.ptp(small) <= 1
    assert sequences(data.batches(5, 16, 0, 1, 1)) == sequences(data.batches(5, 16, 0, 1, 5))
    assert data.fingerprint == load(**settings, data_weights=(0.25, 0.75)).fingerprint
    assert data.fingerprint != load(**settings, data_weights=(1, 1)).fingerprint
    with pytest.raises(ValueError, match="one number for each --data"):
        load(**settings, data_weights=(1,))


def test_prefetch_works_ahead_and_can_be_closed():
    made, ahead = [], threading.Event()
    stream = prefetch(lambda step: [made.append(step), step == 7 and ahead.set(), step][-1], range(5, 10**9))
    assert next(stream) == 5 and ahead.wait(30)
    stream.close()
    assert made == [5, 6, 7] and not any(each.name.startswith("prefetch") for each in threading.enumerate())
    assert list(prefetch(str, range(2))) == ["0", "1"]


def test_prefetch_raises_an_error_at_its_step():
    stream = prefetch(lambda step: 1 // (1 - step), range(9))
    assert next(stream) == 1
    with pytest.raises(ZeroDivisionError):
        next(stream)
