"""Write the documents of samples/sentences.txt in every other input format: python data/make_samples.py [FOLDER]."""

import csv
import gzip
import json
import sys
import textwrap
from pathlib import Path

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet

from pretrain.config.data import DataSettings
from pretrain.data import Batch, load_eval_set
from pretrain.parallel import Group

SAMPLES = Path(__file__).parent / "samples"


def write_text_formats(documents: list[str], folder: Path) -> None:
    (folder / "prose.txt").write_text("\n\n".join(textwrap.fill(text, 72) for text in documents) + "\n", "utf-8")
    rows = [{"id": number, "text": text} for number, text in enumerate(documents)]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    (folder / "documents.jsonl").write_bytes(lines)
    (folder / "documents.jsonl.gz").write_bytes(gzip.compress(lines, mtime=0))
    for name, separator in (("documents.csv", ","), ("documents.tsv", "\t")):
        with (folder / name).open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, ["id", "text"], delimiter=separator, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, folder / "documents.parquet")
    with pyarrow.ipc.new_stream(folder / "documents.arrow", table.schema) as stream:
        stream.write_table(table)


def write_shard(batch: Batch, path: Path, length: int, predictions: int) -> None:
    """A batch of sentence pairs in NVIDIA's layout."""

    def padded(values: np.ndarray, bounds: np.ndarray, width: int) -> np.ndarray:
        return np.array([np.pad(row, (0, width - len(row))) for row in np.split(values, bounds[1:-1])], np.int32)

    targets = np.searchsorted(batch.targets, batch.offsets)
    arrays = {
        "input_ids": padded(batch.input_ids, batch.offsets, length),
        "input_mask": padded(np.ones(batch.tokens), batch.offsets, length),
        "segment_ids": padded(batch.token_type_ids, batch.offsets, length),
        "masked_lm_positions": padded(batch.position_ids[batch.targets], targets, predictions),
        "masked_lm_ids": padded(batch.labels, targets, predictions),
        "next_sentence_labels": batch.pair_labels.astype(np.int8),
    }
    with h5py.File(path, "w") as shard:
        for name, array in arrays.items():
            shard.create_dataset(name, data=array, compression="gzip")


def main(folder: Path) -> None:
    source = SAMPLES / "sentences.txt"
    write_text_formats([" ".join(text.split()) for text in source.read_text("utf-8").split("\n\n")], folder)
    tokenizer, samples = load_eval_set(DataSettings(data=(str(source),), vocab_size=300, max_seq_length=32), Group())
    (shards := folder / "hdf5").mkdir(exist_ok=True)
    words = (tokenizer.token(each) + "\n" for each in range(tokenizer.vocab_size))
    (shards / "vocab.txt").write_text("".join(words), "utf-8")
    write_shard(next(samples.batches(0, 1, samples.samples)), shards / "sample_training_0.hdf5", 32, 5)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else SAMPLES)
