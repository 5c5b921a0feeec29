"""The settings of sentence-transformers folders, and cross-encoders, held to the stock library."""

import json
import math
import random
import subprocess
from collections import Counter

import numpy as np
import pytest
import pytrec_eval
import torch
import torch.nn.functional as F
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import pretrain
from pretrain.commands.finetune import FinetuneSettings
from pretrain.errors import UserError
from pretrain.model import choose_ops
from pretrain.parallel import Group
from pretrain.tasks.kinds.search import Search
from pretrain.tasks.runner import Runner
from pretrain.tasks.start import Start
from tests.helpers import DEVICES, launch
from tests.published import TEXT, publish, stock_tokenizer
from tests.tasks.test_search import WORDS

ENCODER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"


def pairs(folder, name, count, queries=None):
    """Passages without a query are only candidates."""
    rng, rows = random.Random(name), {}
    while len(rows) < count:
        words = [rng.choice([str.lower, str.title])(word) for word in rng.sample(WORDS, rng.randint(3, 7))]
        rows[" ".join(words)] = " ".join(rng.sample(words, 3)) * (len(rows) < (queries or count))
    lines = (json.dumps({"query": query, "passage": passage}) for passage, query in rows.items())
    (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return folder / f"{name}.jsonl", list(filter(None, rows.values())), list(rows)


def edit(path, entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def sentence_model(folder, family="bert", encoder=None, model=None, normalizes=False):
    """Its tokenizer tells capitals from small letters."""
    body = publish(folder / "body", family, "AutoModel")
    if family == "bert":
        edit(body / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer", "do_lower_case": False})
    parts = [modules.Transformer(str(body), max_seq_length=40), modules.Pooling(32), modules.Normalize()]
    SentenceTransformer(modules=parts[: 2 + normalizes], device="cpu").save(str(folder), create_model_card=False)
    edit(folder / ENCODER, encoder or {})
    edit(folder / MODEL, model or {})
    return folder


def assert_scores(result, answers, scores):
    """`scores` is [queries, passages], with the right ones on its diagonal and -inf for what is not ranked."""
    rows = [json.loads(line) for line in answers.read_text().splitlines()]
    ours, ranking = (np.array([row[name] for row in rows]) for name in ("scores", "ranking"))
    np.testing.assert_allclose(ours, np.take_along_axis(scores, ranking, 1), rtol=1e-4, atol=1e-4)
    run = {str(row): {str(n): score for n, score in enumerate(own)} for row, own in enumerate(scores.tolist())}
    found = pytrec_eval.RelevanceEvaluator({row: {row: 1} for row in run}, {"ndcg_cut_10"}).evaluate(run)
    assert result.ndcg_at_10 == pytest.approx(np.mean([each["ndcg_cut_10"] for each in found.values()]), abs=1e-6)


LOWER, PROMPTS = {"do_lower_case": True}, {"prompts": {"query": "Name: ", "document": "Value: ", "other": "a "}}
SETTINGS = {
    "cased": {"model": PROMPTS},
    "lowered WordPiece": {"encoder": LOWER, "model": PROMPTS},
    "lowered BPE": {"family": "roberta", "encoder": LOWER, "model": PROMPTS},
    "dot": {"model": {"similarity_fn_name": "dot"}},
    "dot of cut unit vectors": {"model": {"similarity_fn_name": "dot", "truncate_dim": 8}, "normalizes": True},
    "cut cosine": {"model": {"truncate_dim": 8}},
    "euclidean": {"model": {"similarity_fn_name": "euclidean"}},
    "manhattan": {"model": {"similarity_fn_name": "manhattan"}, "normalizes": True},
    "default for queries": {"model": {"prompts": {"query": "Name: "}, "default_prompt_name": "query"}},
    "own lengths": {"encoder": {"max_seq_length": 9, "query_length": 6, "document_length": 12}},
    "tokenizer's length": {"encoder": {"tokenizer_args": {"model_max_length": 9}}},
    "call's length": {"encoder": {"query_length": 5, "processing_kwargs": {"text": {"max_length": 9}}}},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_honoured_and_kept(name, tmp_path):
    source, saved = sentence_model(tmp_path / "source", **SETTINGS[name]), tmp_path / "saved"
    test, queries, passages = pairs(tmp_path, "test", 20)
    training = {"train": pairs(tmp_path, "train", 16)[0], "epochs": 1, "global_batch_size": 8, "output_dir": saved}
    kept = []
    for folder, flags in ((source, {"epochs": 0}), (saved, training)):
        answers = tmp_path / f"{folder.name}.jsonl"
        result = pretrain.finetune(source, test=test, predictions=answers, device="cpu", **flags)
        stock = SentenceTransformer(str(folder), device="cpu")
        scores = stock.similarity(stock.encode_query(queries), stock.encode_document(passages))
        assert_scores(result, answers, scores.numpy())
        assert result.ranked_by == stock.similarity_fn_name
        settings = (stock.prompts, stock.default_prompt_name, stock.similarity_fn_name, stock.truncate_dim)
        kept.append((*settings, len(stock), stock[0].do_lower_case, stock.preprocess([TEXT])["input_ids"].tolist()))
    assert kept[0] == kept[1]


def test_a_default_prompt_and_an_old_name_of_the_settings_file(tmp_path):
    model = {"prompts": {"find": "Name: "}, "default_prompt_name": "find"}
    source = sentence_model(tmp_path / "source", encoder={"max_seq_length": 12}, model=model)
    (source / ENCODER).rename(source / "sentence_roberta_config.json")
    (test, queries, passages), answers = pairs(tmp_path, "test", 20), tmp_path / "answers.jsonl"
    result = pretrain.finetune(source, test=test, epochs=0, predictions=answers, output_dir=tmp_path / "saved")
    first, saved = (SentenceTransformer(str(folder), device="cpu") for folder in (source, tmp_path / "saved"))
    for one, other in [(first.encode,) * 2, (saved.encode,) * 2, (saved.encode_query, saved.encode_document)]:
        assert_scores(result, answers, first.similarity(one(queries), other(passages)).numpy())


def test_a_given_length_holds_for_every_kind_of_text_in_the_saved_folder(tmp_path):
    encoder = {"document_length": 30, "processor_kwargs": {"model_max_length": 20}}
    source, answers = sentence_model(tmp_path / "source", encoder=encoder), tmp_path / "answers.jsonl"
    (test, queries, passages), saved = pairs(tmp_path, "test", 20), tmp_path / "saved"
    result = pretrain.finetune(source, test=test, epochs=0, max_seq_length=8, predictions=answers, output_dir=saved)
    stock = SentenceTransformer(str(saved), device="cpu")
    assert stock.max_seq_length == 8
    scores = stock.similarity(stock.encode_query(queries), stock.encode_document(passages))
    assert_scores(result, answers, scores.numpy())


@pytest.mark.parametrize(
    ("name", "entries", "message"),
    [
        (ENCODER, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "sets add_special_tokens"),
        (ENCODER, {"config_args": {"num_hidden_layers": 1}}, "sets num_hidden_layers"),
        (MODEL, {"truncate_dim": "8"}, "truncate_dim must be a whole number"),
        (MODEL, {"default_prompt_name": "find"}, "no prompt of that name"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(name, entries, message, tmp_path):
    edit(sentence_model(tmp_path / "source") / name, entries)
    with pytest.raises(UserError, match=message):
        pretrain.finetune(tmp_path / "source", test=pairs(tmp_path, "test", 4)[0], epochs=0)


@pytest.mark.parametrize(("name", "scale"), [("dot", 1), ("cut cosine", 20), ("manhattan", 20)])
def test_training_uses_the_models_own_similarity(name, scale, tmp_path):
    source, (path, queries, passages) = sentence_model(tmp_path / "m", **SETTINGS[name]), pairs(tmp_path, "train", 6)
    settings, cpu = FinetuneSettings(model=str(source), train=path, test=path, dropout=0), torch.device("cpu")
    search, start = Search(settings), Start(str(source), settings, Group(), ranks_by="vectors")
    run = Runner(
        search.head.new_model(start, 0), choose_ops(start.config, cpu, torch.float32), "fp32", cpu, Group(), 99
    )
    steps = search.micro_batches(run, search.tokenize(search.splits["train"], start), np.arange(6), key=0)
    stock = SentenceTransformer(str(source), device="cpu")
    expected = F.cross_entropy(scale * stock.similarity(stock.encode(queries), stock.encode(passages)), torch.arange(6))
    assert sum(step().item() for step in steps) == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize("is_cased", [False, True])
def test_the_folder_of_a_run_matches_the_case_of_its_training(is_cased, tmp_path):
    model = PROMPTS | {"default_prompt_name": "other", "similarity_fn_name": "dot", "truncate_dim": 8}
    source, run = sentence_model(tmp_path / "source", encoder=LOWER, model=model), tmp_path / "run"
    (tmp_path / "text.txt").write_text(TEXT[:20_000])
    flags = {"max_seq_length": 32, "global_batch_size": 4, "eval_samples": 8, "max_steps": 2, "head_steps": 1}
    flags |= {"init_from": source, "data": tmp_path / "text.txt", "output_dir": run, "device": "cpu"}
    flags |= {"new_tokenizer": True, "cased": True, "vocab_size": 400} if is_cased else {}
    pretrain.train(stop_at_step=1, **flags)
    pretrain.train(**flags)
    pretrain.export(run, step=1, output_dir=tmp_path / "export")

    text, tokenizer = "The Name is A Value", pretrain.data.load_tokenizer(run)
    assert tokenizer.lowers_case == (not is_cased)
    for folder in (run / "model", tmp_path / "export"):
        stock = SentenceTransformer(str(folder), device="cpu")
        assert stock.preprocess([text])["input_ids"][0, 1:-1].tolist() == tokenizer.encode([text])[0].tolist()
        assert {name: getattr(stock, name) for name in model} == model


def cross_encoder(folder, family="bert", labels=1):
    return publish(folder, family, "AutoModelForSequenceClassification", num_labels=labels)


def stock_logits(folder, queries, passages):
    every = [(query, passage) for query in queries for passage in passages]
    stock = CrossEncoder(str(folder), device="cpu")
    return stock.predict(every, activation_fn=torch.nn.Identity(), batch_size=512).reshape(len(queries), -1)


@pytest.mark.parametrize(("family", "has_settings"), [("bert", False), ("roberta", True), ("albert", False)])
def test_a_cross_encoder_is_scored_and_saved_as_one(family, has_settings, tmp_path):
    source, answers = tmp_path / "source", tmp_path / "answers.jsonl"
    if family == "albert":  # which its stock module runs
        publish(source, "bert")
        options = {"vocab_size": len(stock_tokenizer("bert")), "embedding_size": 16, "num_labels": 1}
        publish(tmp_path / "albert", family, "AutoModelForSequenceClassification", **options, type_vocab_size=2)
        for name in ("config.json", "model.safetensors"):
            (tmp_path / "albert" / name).replace(source / name)
    else:
        cross_encoder(source, family)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family != "roberta")]
    edit(source / "tokenizer_config.json", {"model_input_names": inputs})
    edit(source / "config.json", {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Tanh"})
    if has_settings:
        stock = CrossEncoder(str(source), max_length=24, prompts={"ask": "Name: "}, default_prompt_name="ask")
        stock.save(str(source), create_model_card=False)
    test, queries, passages = pairs(tmp_path, "test", 12)
    result = pretrain.finetune(source, test=test, epochs=0, predictions=answers, output_dir=tmp_path / "saved")
    pretrain.export(source, output_dir=tmp_path / "export")
    assert result.ranked_by == "cross-encoder" and bool(result.test_truncated) == has_settings
    for folder in (source, tmp_path / "saved", tmp_path / "export"):
        assert_scores(result, answers, stock_logits(folder, queries, passages))
        assert isinstance(CrossEncoder(str(folder), device="cpu").activation_fn, torch.nn.Tanh)
    rows = pretrain.predict(source, data=test, predictions=tmp_path / "new.jsonl", device="cpu").predictions.read_text()
    scores = [json.loads(line)["score"] for line in rows.splitlines()]
    np.testing.assert_allclose(scores, stock_logits(source, queries, passages).diagonal(), atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_in_a_large_pool_it_ranks_the_best_100_by_bm25(device, tmp_path):
    source, answers = cross_encoder(tmp_path / "source"), tmp_path / "answers.jsonl"
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    edit(source / "tokenizer_config.json", {"model_input_names": inputs, "model_max_length": 11})
    test, queries, passages = pairs(tmp_path, "test", 400, queries=5)
    result = pretrain.finetune(source, test=test, epochs=0, predictions=answers, device=device, precision="fp32")
    assert (result.ranked_by, result.test_passages) == ("cross-encoder on the best 100 by BM25", 400)

    words = [passage.lower().split() for passage in passages]  # each is one token
    holders, usual = Counter(word for each in words for word in each), np.mean([len(each) for each in words])
    rarity = {word: math.log(1 + (400 - count + 0.5) / (count + 0.5)) for word, count in holders.items()}
    scores = stock_logits(source, queries, passages)
    for row, line in enumerate(answers.read_text().splitlines()):
        asked, others = queries[row].lower().split(), np.setdiff1d(np.arange(400), json.loads(line)["ranking"])
        bm25 = np.array([sum(rarity[w] for w in asked if w in own) / (1.54 + 0.36 * len(own) / usual) for own in words])
        assert len(others) == 300 and bm25[others].max() <= np.delete(bm25, others).min() + 1e-9
        scores[row, others] = -np.inf
    assert_scores(result, answers, scores)


@pytest.mark.long
def test_two_ranks_rerank_as_one_does(tmp_path):
    source, test = cross_encoder(tmp_path / "source"), pairs(tmp_path, "test", 120, queries=9)[0]
    flags = ["finetune", source, "--test", test, "--epochs", 0, "--device", "cpu", "--output-dir", tmp_path / "saved"]
    together = json.loads(launch("-m", "pretrain", *flags, ranks=2, stderr=subprocess.DEVNULL))
    alone = pretrain.finetune(source, test=test, epochs=0)
    assert (together["ndcg_at_10"], together["recall_at_100"]) == (alone.ndcg_at_10, alone.recall_at_100)


def test_a_classifier_is_never_taken_for_an_embedder(tmp_path):
    path = pairs(tmp_path, "test", 4)[0]
    with pytest.raises(UserError, match=r"is a cross-encoder.*--task rerank"):
        pretrain.finetune(cross_encoder(tmp_path / "one"), train=pairs(tmp_path, "train", 4)[0], test=path)
    with pytest.raises(UserError, match="is a classifier with 2 labels"):
        pretrain.finetune(cross_encoder(tmp_path / "two", labels=2), test=path, epochs=0)


def test_compare_tells_cross_encoders_apart_by_their_heads_alone(tmp_path):
    first, test = cross_encoder(tmp_path / "first"), pairs(tmp_path, "test", 12)[0]
    stock = CrossEncoder(str(first), device="cpu")
    stock.model.classifier.weight.data.neg_()
    stock.save(str(tmp_path / "second"), create_model_card=False)
    result = pretrain.compare(first, tmp_path / "second", test=test, epochs=0)
    assert result.test_passages == 12 and result.models[1].ranked_by == "cross-encoder"
    assert result.models[1].mean == pretrain.finetune(tmp_path / "second", test=test, epochs=0).score
    assert result.models[1].mean != result.models[0].mean
