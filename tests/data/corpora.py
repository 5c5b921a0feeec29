"""Corpora in which every word is one token that names its own place, so a batch shows where its text came from."""

import json
import random
from itertools import pairwise

import numpy as np

from pretrain.config.data import CorpusSettings, DataSettings
from pretrain.data import load_data
from pretrain.data.corpus.prepare import prepare
from pretrain.data.corpus.storage import Corpus
from pretrain.data.read.documents import read_fragments
from pretrain.data.read.find_files import find_files
from pretrain.parallel import Group
from tests.helpers import ROOT

SAMPLES = ROOT / "data" / "samples"
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PAD, UNK, CLS, SEP, MASK, STOP, FIRST_WORD = range(7)


def write_vocabulary(path, words):
    path.write_text("".join(f"{word}\n" for word in [*SPECIALS, *words]), encoding="utf-8")
    return str(path)


def write_documents(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def numbered(folder, lengths, stop_every=0):
    """Settings for documents of these lengths, and their ids. Token n of the corpus is FIRST_WORD + n, or a stop."""
    ids = FIRST_WORD + np.arange(sum(lengths))
    if stop_every:
        ids[stop_every - 1 :: stop_every] = STOP
    documents = np.split(ids, np.cumsum(lengths)[:-1])
    return {
        "data": (write_documents(folder / "numbered.jsonl", map(spell, documents)),),
        "tokenizer": write_vocabulary(folder / "vocab.txt", [".", *(f"w{FIRST_WORD + n}" for n in range(len(ids)))]),
    }, documents


def spell(ids):
    return " ".join("." if each == STOP else f"w{each}" for each in ids)


def prose(documents, seed=0):
    """Documents of sentences of the sample's words."""
    rng = random.Random(seed)
    words = [word for word in (SAMPLES / "sentences.txt").read_text("utf-8").split() if word.isalpha()]

    def sentence():
        return " ".join(rng.choices(words, k=rng.randint(3, 12))) + "."

    return [" ".join(sentence() for _ in range(rng.randint(2, 9))) for _ in range(documents)]


def read(argument, **settings):
    """The documents of a --data argument."""
    texts, settings = [""], CorpusSettings(**settings)
    for text, ends in read_fragments(find_files(str(argument)), settings):
        texts[-1] += text
        texts += [""] * ends
    return [text for text in texts if text]


def load(**settings):
    return load_data(DataSettings(**settings), Group(), stated=settings)


def prepared(folder, *data, **settings):
    prepare(CorpusSettings(data=tuple(map(str, data)), **settings), folder, Group())
    return Corpus(folder)


def ids_of(corpus):
    return [corpus.tokens[start:stop].tolist() for start, stop in pairwise(corpus.offsets.whole())]


def unmasked(batch):
    """Each sequence as it was before masking."""
    ids = batch.input_ids.copy()
    ids[batch.targets] = batch.labels
    return [ids[start:stop].tolist() for start, stop in pairwise(batch.offsets)]


def sequences(batches):
    """All that the model sees of each sequence, in a form that can be sorted and compared."""
    rows = []
    for batch in batches:
        labels = np.full(batch.tokens, -1)
        labels[batch.targets] = batch.labels
        for number, (start, stop) in enumerate(pairwise(batch.offsets)):
            arrays = (batch.input_ids, batch.token_type_ids, batch.position_ids, labels)
            rows.append(
                (*(each[start:stop].tolist() for each in arrays), batch.pair_labels[number : number + 1].tolist())
            )
    return sorted(rows)


def epoch(data, number=0):
    return data.batches(number, data.samples_per_epoch, 0, 1, 1)[0]


def words_in(batches):
    return sorted(each for batch in batches for ids in unmasked(batch) for each in ids if each not in (CLS, SEP))


def held_out(data, name="held-out"):
    return list(data.eval_sets[name].batches(0, 1, 64))
