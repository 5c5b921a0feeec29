"""For many tokenizers, each task's printed score is the one that the stock libraries get from the saved folder."""

import json
import random
import string

import numpy as np
import pytest
import pytrec_eval
import scipy.stats
import seqeval.metrics
import sklearn.metrics
import torch
import transformers

import pretrain
from pretrain.config.data import CorpusSettings
from pretrain.data.read.find_files import find_files
from pretrain.data.tokenize.train_vocabulary import train_tokenizer
from pretrain.model.pooling import Pooling, write_pooling
from tests.data.corpora import write_documents, write_vocabulary
from tests.data.test_published_tokenizers import publish as tokenizer_files
from tests.helpers import SMALL_MODEL, hub_model
from tests.published import TEXT, TINY_BERT, stock_tokenizer

WORDS = ["the", "The", "name", "Name", "VALUE", "value", "is", "of", "isn't", "in,", "class", "type", "and", "not"]
ODD = ["café", "cafe\u0301", "東京", "می\u200cروم", "🙂"]
MARKERS, ADDED = ["[DRUG]", "<e1>"], ["Zyprexa"]
LENGTH = 24


def trained(**settings):
    def make(folder):
        text = write_documents(folder / "text.jsonl", [TEXT, " ".join([*WORDS, *ODD] * 3)])
        train_tokenizer(find_files(text), CorpusSettings(vocab_size=400, **settings)).save(folder / "trained")
        return folder / "trained"

    return make


def small(family):
    return lambda folder: stock_tokenizer(family).save_pretrained(folder / family) and folder / family


def mecab(folder):
    files, letters = tokenizer_files("mecab", folder), string.printable.strip()
    write_vocabulary(files / "vocab.txt", [*letters, *(f"##{letter}" for letter in letters), "東京"])
    return files


def hub(name):
    return lambda _: hub_model(name)


# The tokenizer's files, the family of its model, and whether tokens are added and search has prompts.
SMALL = {
    "bert": (small("bert"), "bert", True, True),
    "roberta": (small("roberta"), "roberta", True, False),
    "xlm-roberta": (small("xlm-roberta"), "xlm-roberta", True, True),
    "trained-cased": (trained(cased=True), "distilbert", False, False),
    "trained-bpe": (trained(tokenizer_type="bpe"), "modernbert", True, True),
    "trained-unigram": (trained(tokenizer_type="unigram"), "bert", True, False),
    "deberta-v2": (lambda folder: tokenizer_files("deberta-v2", folder), "deberta-v2", True, False),
    "mecab": (mecab, "bert", True, False),
}
ON_THE_HUB = {
    "bert-uncased": (hub(TINY_BERT), "bert", True, False),
    "bert-cased": (hub("google-bert/bert-base-cased"), "bert", True, True),
    "bert-multilingual": (hub("google-bert/bert-base-multilingual-cased"), "bert", False, False),
    "distilbert": (hub("distilbert/distilbert-base-uncased"), "distilbert", True, False),
    "e5": (hub("intfloat/e5-small-v2"), "bert", False, True),
    "roberta-base": (hub("FacebookAI/roberta-base"), "roberta", True, True),
    "xlm-roberta-base": (hub("FacebookAI/xlm-roberta-base"), "xlm-roberta", True, False),
    "modernbert": (hub("answerdotai/ModernBERT-base"), "modernbert", True, True),
    "mpnet": (hub("sentence-transformers/all-mpnet-base-v2"), "mpnet", True, False),
    "albert": (hub("albert/albert-base-v2"), "albert", True, True),
}
QUICK = {("bert", "classes"), ("bert", "search"), ("roberta", "pairs"), ("roberta", "tags"), ("xlm-roberta", "labels")}
QUICK |= {("trained-cased", "score"), ("trained-bpe", "tags"), ("mecab", "pairs")}


def model_of(name, folder):
    """A small random model with this tokenizer, and the words of its texts."""
    files, family, adds, has_prompts = (SMALL | ON_THE_HUB)[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(files(folder))
    if adds:
        tokenizer.add_special_tokens({"additional_special_tokens": MARKERS})
        tokenizer.add_tokens(ADDED)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "cls", "sep")}
    ids |= {"bos_token_id": tokenizer.cls_token_id, "eos_token_id": tokenizer.sep_token_id}
    shape = SMALL_MODEL | {"vocab_size": len(tokenizer), "max_position_embeddings": 130, "initializer_range": 0.2}
    shape |= {"distilbert": {"hidden_dim": 48}, "albert": {"embedding_size": 16}}.get(family, {})
    shape |= {"type_vocab_size": 1} if "roberta" in family else {}
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(family, **shape, **ids))
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    if has_prompts:
        write_pooling(folder / "model", Pooling("mean", "Query: ", "[DRUG] passage: "), shape["hidden_size"], LENGTH)
    literal = [tokenizer.sep_token, tokenizer.mask_token, tokenizer.pad_token, "the[DRUG]s"]
    return folder / "model", [*WORDS * 3, *ODD, *MARKERS * 3, *ADDED, *literal]


def rows_of(task, words, count, seed):
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(words, k=rng.choice([4, 6, 9, 30])))

    for number in range(count):
        first, kind = text(), number % 3
        tokens = first.split()[:9]
        yield {
            "classes": {"text": first, "label": "abc"[kind]},
            "pairs": {"sentence1": first, "sentence2": text(), "label": "abc"[kind]},
            "score": {"text": first, "label": rng.random()},
            "labels": {"text": first, "labels": [label for label in "abc" if rng.random() < 0.5]},
            "tags": {"tokens": tokens, "tags": [rng.choice(["O", "B-X", "B-Y"]) for _ in tokens]},
            "search": {"query": first, "passage": text()},
        }[task]


def logits_of(folder, rows):
    columns = [[row[name] for row in rows] for name in ("text", "sentence1", "sentence2") if name in rows[0]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model(
        **tokenizer(*columns, padding=True, truncation=True, return_tensors="pt")
    ).logits, model.config.id2label


# Each of these holds our answers to stock's, row by row, and returns the name of a score and stock's value for it.


def classes(folder, rows, answers):
    logits, names = logits_of(folder, rows)
    assert np.allclose(logits.softmax(1).amax(1), [row["probability"] for row in answers], atol=1e-4)
    guesses = [names[number] for number in logits.argmax(1).tolist()]
    return "accuracy", sklearn.metrics.accuracy_score([row["label"] for row in rows], guesses)


def score(folder, rows, answers):
    guesses = logits_of(folder, rows)[0][:, 0]
    assert np.allclose(guesses, [row["prediction"] for row in answers], atol=1e-4)
    return "pearson", scipy.stats.pearsonr([row["label"] for row in rows], guesses.double()).statistic


def labels(folder, rows, answers):
    logits, names = logits_of(folder, rows)
    assert np.allclose(logits.sigmoid(), [row["probabilities"] for row in answers], atol=1e-4)
    truth = [[label in row["labels"] for label in names.values()] for row in rows]
    return "f1", sklearn.metrics.f1_score(truth, logits > 0, average="micro")


def tags(folder, rows, answers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, guesses = transformers.AutoModelForTokenClassification.from_pretrained(folder), []
    for words in (row["tokens"] for row in rows):
        best = model(**tokenizer(words, is_split_into_words=True, return_tensors="pt")).logits[0].argmax(1).tolist()
        # A tokenizer that is written in Python has no `word_ids`.
        sizes = [len(tokenizer([word], is_split_into_words=True).input_ids) - 2 for word in words]
        guesses.append([model.config.id2label[best[place]] for place in np.cumsum([1, *sizes[:-1]])])
    assert guesses == [row["predictions"] for row in answers]
    return "f1", seqeval.metrics.f1_score([row["tags"] for row in rows], guesses)


def search(folder, rows, answers):
    from sentence_transformers import SentenceTransformer

    stock = SentenceTransformer(str(folder), device="cpu")
    queries, passages = ([row[name] for row in rows] for name in ("query", "passage"))
    similarities = stock.similarity(stock.encode_query(queries), stock.encode_document(passages)).numpy()
    assert np.allclose(-np.sort(-similarities), [row["scores"] for row in answers], atol=2e-5)
    run = {str(n): {str(m): float(value) for m, value in enumerate(row)} for n, row in enumerate(similarities)}
    scores = pytrec_eval.RelevanceEvaluator({name: {name: 1} for name in run}, {"ndcg_cut_10"}).evaluate(run)
    return "ndcg_at_10", np.mean([each["ndcg_cut_10"] for each in scores.values()])


TASKS = {"classes": classes, "pairs": classes, "score": score, "labels": labels, "tags": tags, "search": search}


@pytest.mark.parametrize(
    ("name", "task"),
    [
        pytest.param(name, task, marks=[] if (name, task) in QUICK else pytest.mark.long)
        for name in SMALL | ON_THE_HUB
        for task in TASKS
    ],
)
def test_the_printed_score_is_the_stock_librarys(name, task, tmp_path):
    model, words = model_of(name, tmp_path)
    rows = {split: list(rows_of(task, words, 30, split)) for split in ("train", "test")}
    files = {split: tmp_path / f"{split}.jsonl" for split in rows}
    for split, path in files.items():
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows[split]))
    saved, answers = tmp_path / "saved", tmp_path / "answers.jsonl"
    settings = {"epochs": 1, "global_batch_size": 10, "device": "cpu", "output_dir": saved, "predictions": answers}
    length = 128 if task == "tags" else LENGTH  # stock has no windows
    result = pretrain.finetune(model, **files, **settings, max_seq_length=length).model_dump()
    with torch.no_grad():
        metric, expected = TASKS[task](saved, rows["test"], list(map(json.loads, answers.read_text().splitlines())))
    assert result["task"] == task.replace("pairs", "classes")
    assert (result.get("whole_test") or result)[metric] == pytest.approx(expected, abs=1e-5)
