"""--config fast: its start, its masks, and that it is still an ordinary run of a stock BERT."""

import random

import pytest
import transformers

from pretrain.errors import UserError
from tests.data.corpora import SAMPLES, held_out, write_documents, write_vocabulary
from tests.helpers import cli, job_of, launch, metrics, padded, weights


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Flags for text of 60 equally frequent words, in which a word's successor is one of two."""
    folder, rng, documents = tmp_path_factory.mktemp("chain"), random.Random(0), []
    for _ in range(400):
        words = [rng.randrange(60)]
        while len(words) < 30:
            words.append((7 * words[-1] + rng.randrange(2)) % 60)
        documents.append(" ".join(f"w{word}" for word in words))
    vocabulary = write_vocabulary(folder / "vocab.txt", [f"w{word}" for word in range(60)])
    files = ["--data", write_documents(folder / "text.jsonl", documents), "--tokenizer", vocabulary]
    return [*files, "--config", "fast", "--device", "cpu", "--max-seq-length", "32", "--global-batch-size", "6"]


def job(flags):
    return job_of(*flags)


@pytest.mark.parametrize("model", ["tiny", "mini", "modern-tiny", "modern-mini"])
def test_in_stock_transformers_the_start_already_reads_its_neighbours(chain, tmp_path, model):
    accuracies = {}
    for start in ("neighbours", "corpus"):
        cli(*chain, "--model", model, "--weight-init", start, "--max-steps", 1, "--output-dir", tmp_path / start)
        assert metrics(tmp_path / start, "learning_rate") == [0]
        (batch,) = held_out(job([*chain, "--weight-init", "bert"]).data)
        arguments = padded(batch)
        logits = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / start / "model")(**arguments).logits
        accuracies[start] = (logits.argmax(2) == arguments["labels"]).sum() / len(batch.labels)
    assert accuracies["neighbours"] < 0.1 and accuracies["corpus"] > 0.4


def test_a_modernbert_starts_from_corpus_statistics_too(chain):
    flags = [*chain, "--model", "modern-tiny"]
    assert not job(flags).model.decoder[0].equal(job([*flags, "--weight-init=neighbours"]).model.decoder[0])


def test_it_trains_on_more_masks_and_is_scored_on_the_usual_ones(chain):
    fast, usual = job(chain), job([*chain, "--mask-rate", "0.15", "--weight-init", "bert"])
    assert [len(each.batches(0)[0].labels) for each in (fast, usual)] == [6 * 9, 6 * 4]
    assert held_out(fast.data)[0].targets.tolist() == held_out(usual.data)[0].targets.tolist()


def test_only_training_text_is_counted(chain):
    data = job([*chain, "--weight-init", "bert"]).data
    ids, _ = data.text(10**6)
    assert [int((ids == word).sum()) for word in range(4, 65)] == data.token_counts[4:].tolist()


def test_it_resumes_bit_for_bit(chain, tmp_path):
    flags = [*chain, "--max-steps", 6]
    cli(*flags, "--output-dir", tmp_path / "whole")
    cli(*flags, "--output-dir", tmp_path / "broken", "--stop-at-step", 3)
    with pytest.raises(UserError, match="--eval-mask-rate"):
        cli(*flags, "--output-dir", tmp_path / "broken", "--eval-mask-rate", 0.2)
    cli(*flags, "--output-dir", tmp_path / "broken")
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


@pytest.mark.long
def test_sharded_ranks_continue_one_process(chain, tmp_path):
    flags = [*chain, "--max-steps", 6, "--fp32"]
    cli(*flags, "--output-dir", tmp_path / "one")
    cli(*flags, "--output-dir", tmp_path / "two", "--stop-at-step", 3)
    launch("-m", "pretrain", *flags, "--zero", "--output-dir", tmp_path / "two", ranks=2)
    assert metrics(tmp_path / "two", "loss") == pytest.approx(metrics(tmp_path / "one", "loss"), rel=1e-4)


def test_it_starts_from_shards_that_are_already_masked(tmp_path):
    files = ["--data", SAMPLES / "hdf5" / "sample_training_0.hdf5", "--tokenizer", SAMPLES / "hdf5" / "vocab.txt"]
    cli("--config", "fast", *files, "--global-batch-size", 2, "--max-steps", 2, "--output-dir", tmp_path)
    assert metrics(tmp_path, "skipped") == [False, False]
