import h5py
import numpy as np
import pytest

from pretrain.errors import UserError
from tests.data.corpora import MASK, SAMPLES, epoch, held_out, load, sequences, unmasked

VOCABULARY = str(SAMPLES / "hdf5" / "vocab.txt")
with h5py.File(SAMPLES / "hdf5" / "sample_training_0.hdf5") as sample:
    ARRAYS = {name: array[:] for name, array in sample.items()}
COUNT = len(ARRAYS["input_ids"])


def write(path, rows=slice(None), **changes):
    with h5py.File(path, "w") as shard:
        for name, array in (ARRAYS | changes).items():
            if array is not None:
                shard[name] = array[rows]
    return str(path)


def expected(rows):
    """Read as NVIDIA's loader does."""
    result = []
    for row in rows:
        length = int(ARRAYS["input_mask"][row].sum())
        labels = [-1] * length
        for position, label in zip(ARRAYS["masked_lm_positions"][row], ARRAYS["masked_lm_ids"][row], strict=True):
            if position == 0:
                break
            labels[position] = label
        ids, types = (ARRAYS[name][row, :length].tolist() for name in ("input_ids", "segment_ids"))
        result.append((ids, types, list(range(length)), labels, [ARRAYS["next_sentence_labels"][row]]))
    return sorted(result)


def test_two_shards_feed_eight_ranks_each_sample_once(tmp_path):
    write(tmp_path / "a_training_0.hdf5", slice(0, 4))
    write(tmp_path / "a_training_1.hdf5", slice(4, -2))
    test = write(tmp_path / "a_test_0.hdf5", slice(-2, None))
    data = load(data=(str(tmp_path),), eval_data=(test,), tokenizer=VOCABULARY)
    parts = [part for rank in range(8) for part in data.batches(3, COUNT - 2, rank, 8, 2)]
    assert sequences(parts) == expected(range(COUNT - 2))
    assert sequences(held_out(data, "a_test_0")) == expected([-2, -1])


def test_some_rows_are_held_out_and_fully_masked(tmp_path):
    kept = np.where(ARRAYS["input_ids"] == MASK, 9, ARRAYS["input_ids"])
    data = load(
        data=(write(tmp_path / "a.h5", input_ids=kept),), tokenizer=VOCABULARY, held_out_share=0.2, objective="mlm"
    )
    (held,) = held_out(data)
    assert (held.input_ids[held.targets] == MASK).all() and not len(held.pair_labels)
    assert data.samples_per_epoch + len(held.offsets) - 1 == COUNT
    assert not any(ids in unmasked(epoch(data)) for ids in unmasked(held))
    words = [each for ids in unmasked(epoch(data)) for each in ids if each > MASK]
    assert data.token_counts.tolist() == np.bincount(words, minlength=300).tolist()


@pytest.mark.parametrize(
    ("changes", "settings", "cause"),
    [
        ({}, {"tokenizer": None}, "--tokenizer"),
        ({}, {"max_seq_length": 16}, "--max-seq-length 32"),
        ({"input_ids": ARRAYS["input_ids"] + 70_000}, {}, "ids outside the tokenizer's 300"),
        ({"segment_ids": None}, {}, "no 'segment_ids'"),
        ({"segment_ids": 1 - ARRAYS["segment_ids"]}, {}, "segment ids"),
        ({"input_mask": ARRAYS["input_mask"][:, :9]}, {}, "shapes"),
        ({"masked_lm_positions": ARRAYS["masked_lm_positions"] + 30}, {}, "outside its sequence"),
    ],
)
def test_a_shard_that_does_not_fit_is_refused(changes, settings, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        load(data=(write(tmp_path / "a.hdf5", **changes),), **{"tokenizer": VOCABULARY} | settings)


def test_a_damaged_shard_or_a_mix_with_text_is_refused(tmp_path):
    with pytest.raises(UserError, match="cannot be mixed"):
        load(data=(str(SAMPLES / "hdf5"), str(SAMPLES / "prose.txt")), tokenizer=VOCABULARY)
    (tmp_path / "a.hdf5").write_bytes(b"not a shard")
    with pytest.raises(UserError, match=r"cannot read .*a\.hdf5"):
        load(data=(str(tmp_path),), tokenizer=VOCABULARY)
