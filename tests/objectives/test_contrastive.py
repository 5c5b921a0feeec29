"""`--objective contrastive`, held to sentence-transformers."""

import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import pretrain
from pretrain.errors import UserError
from pretrain.model import Inputs
from pretrain.objectives.contrastive import lexicon
from tests.helpers import DEVICES, cli, job_of, launch, metrics, weights
from tests.published import publish, stock_tokenizer
from tests.tasks.models import published
from tests.tasks.test_sentence_models import PROMPTS, cross_encoder, sentence_model

WORDS = sorted(word for word in stock_tokenizer("bert").vocab if word.isalpha() and len(word) > 2)
QUICK = ["--max-steps", 4, "--precision", "fp32", "--device", "cpu"]


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    """A BEIR folder. Each passage has four rare words among common ones, and its query has three of those."""
    folder, rng = tmp_path_factory.mktemp("collection"), random.Random(0)
    corpus, queries = [], []
    for number in range(200):
        own = rng.sample(WORDS[8:], 4)
        title, *text = (" ".join(rng.sample([*own[1:], *rng.choices(WORDS[:8], k=7)], 10)) + "." for _ in range(3))
        corpus.append({"_id": f"d{number}", "title": f"{own[0]} {title}", "text": " ".join(text)})
        queries.append({"_id": f"q{number}", "text": " ".join([*own[1:], *rng.choices(WORDS[:8], k=4)])})
    for name, rows in (("corpus", corpus), ("queries", queries)):
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "qrels").mkdir()
    (folder / "qrels" / "test.tsv").write_text("".join(f"q{n} 0 d{n} 1\n" for n in range(200)))
    return folder


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return sentence_model(tmp_path_factory.mktemp("embedder"), model=PROMPTS)


@pytest.fixture
def flags(embedder, collection):
    return ["--init-from", embedder, "--data", collection, *QUICK]


def test_the_default_run_finds_more_from_the_passages_alone(embedder, collection, tmp_path, capsys):
    run = pretrain.train(init_from=embedder, data=collection, held_out_share=0.2, epochs=12, output_dir=tmp_path)
    before, after = pretrain.compare(embedder, run.model, test=collection, epochs=0).models
    assert after.verdict == "better" and after.mean > before.mean + 0.2
    assert run.eval_loss < run.eval_before["eval_contrastive_loss"] - 0.3 and run.verdict == "healthy."
    capsys.readouterr()
    assert cli("report", tmp_path) == 0
    report = capsys.readouterr().out
    assert "Sentences that find their passage" in report and "a blind guess" in report and "masked" not in report
    assert not (run.model / "objective.safetensors").exists()


def test_a_beir_folder_gives_its_titles_and_none_of_its_queries(flags, collection):
    rows, tokenizer = map(json.loads, (collection / "corpus.jsonl").open()), stock_tokenizer("bert")
    expected = sum(len(tokenizer.tokenize(f"{row['title']} {row['text']}".lower())) for row in rows)
    job = job_of(*flags, "--eval-data", collection / "queries.jsonl")
    assert (job.data.documents, job.data.tokens) == (200, expected)


def test_the_losses_are_distances_to_the_stock_vectors_plus_the_words(flags, embedder):
    job = job_of(*flags, "--micro-batch-size", 99)
    (batch,), stock, state = job.batches(0), SentenceTransformer(str(embedder), device="cpu"), job.model.state_dict()
    table, idf = state["objective.lexicon.table"], state["objective.lexicon.idf"]
    expected, prompts = (
        [0.0, 0.0],
        [stock.tokenizer(PROMPTS["prompts"][name]).input_ids[:-1] for name in ("document", "query")],
    )
    for ids, is_query in zip(np.split(batch.input_ids, batch.offsets[1:-1]), batch.pair_labels, strict=True):
        assert ids[: len(prompts[is_query])].tolist() == prompts[is_query] and len(ids) <= 40
        inputs = {"input_ids": torch.tensor(ids)[None], "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
        vector = F.normalize(stock.eval()(inputs)["sentence_embedding"])[0].detach()
        shares = {id: count / (count + 1.2) * idf[id] for id, count in Counter(ids.tolist()).items()}
        words = sum(share * table[id] for id, share in shares.items()) / sum(s**2 for s in shares.values()) ** 0.5
        expected[1 - is_query] += float((vector - F.normalize(vector + words, dim=0)).square().sum())
    losses = job.objective.losses(Inputs.of(batch, torch.device("cpu")), [1.0, 1.0])
    assert [float(each.total) for each in losses] == pytest.approx(expected, rel=1e-3) and min(expected) > 0.1


def test_hard_negatives_are_the_nearest_other_passages(monkeypatch):
    monkeypatch.setattr(lexicon, "_BATCH", 7)
    vectors = F.normalize(torch.randn(30, 5, generator=torch.Generator().manual_seed(0)))
    assert lexicon.nearest_others(vectors).tolist() == torch.cdist(vectors, vectors).argsort(1)[:, 1:5].tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_a_resume_is_exact_and_needs_no_original(device, embedder, collection, tmp_path):
    source = shutil.copytree(embedder, tmp_path / "source")
    flags = ["--init-from", source, "--data", collection, "--max-steps", 3, "--device", device, "--deterministic"]
    flags += ["--no-compile", "--global-batch-size", 2, "--loss-scale", 16]
    assert cli(*flags, "--output-dir", tmp_path / "whole") == 0
    assert cli(*flags, "--output-dir", tmp_path / "parts", "--stop-at-step", 1) == 0
    shutil.rmtree(source)
    assert cli("--output-dir", tmp_path / "parts") == 0
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole") and not any(
        metrics(tmp_path / "parts", "skipped")
    )


def test_ranks_and_micro_batches_only_split_the_work(flags, tmp_path):
    flags += ["--teacher", cross_encoder(tmp_path / "teacher", "roberta"), "--global-batch-size", 5]
    assert cli(*flags, "--output-dir", tmp_path / "one") == 0
    launch("-m", "pretrain", *flags, "--micro-batch-size", 1, "--output-dir", tmp_path / "two", ranks=2)
    for name in ("query_loss", "passage_loss"):
        assert metrics(tmp_path / "two", name) == pytest.approx(metrics(tmp_path / "one", name), rel=5e-3)
    first, second = (metrics(tmp_path / name)[-1]["eval_contrastive_loss"] for name in ("one", "two"))
    assert second == pytest.approx(first, rel=0.02)


def test_the_words_follow_a_cross_encoder_against_the_text(flags, tmp_path, monkeypatch):
    def fit(own, passages, queries, offsets, neighbours, judged, seed):
        lexicon.fit_lexicon(own, passages, queries, offsets, neighbours, judged, seed)
        asked, found = (
            F.normalize(each.vectors + own(torch.tensor(each.texts.input_ids), torch.tensor(each.texts.offsets)))
            for each in (queries, passages)
        )
        best = (asked[judged.queries, None] * found[judged.candidates]).sum(2).argmax(1)
        agreements.append(float((best == judged.logits.argmax(1)).float().mean()))

    agreements, teacher = [], cross_encoder(tmp_path)
    monkeypatch.setattr("pretrain.objectives.contrastive.objective.fit_lexicon", fit)
    for weight in (0.001, 1):
        job_of(*flags, "--teacher", teacher, "--teacher-weight", weight)
    assert agreements[1] > agreements[0] + 0.1


def with_dense(folder):
    parts = [modules.Transformer(str(publish(folder / "body", kind="AutoModel")), max_seq_length=40)]
    parts += [modules.Pooling(32, "max"), modules.Dense(32, 8), modules.Normalize()]
    SentenceTransformer(modules=parts, device="cpu").save(str(folder), create_model_card=False)
    return folder


@pytest.mark.parametrize("family", ["dense", "bert", "roberta", "distilbert", "modernbert", "albert"])
def test_the_folder_has_the_trained_vectors_in_the_stock_library(family, collection, tmp_path):
    source = with_dense(tmp_path / "source") if family == "dense" else published(tmp_path / "source", family)
    flags = ["--init-from", source, "--data", collection, "--objective", "contrastive", *QUICK]
    assert cli(*flags, "--output-dir", tmp_path / "run", "--stop-at-step", 2) == 0
    assert cli("--output-dir", tmp_path / "run") == 0
    folder, texts = tmp_path / "run" / "model", [" ".join(WORDS[:9]), " ".join(WORDS)]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    answers = pretrain.predict(folder, data=tmp_path / "texts.txt", predictions=tmp_path / "out.jsonl", device="cpu")
    ours = [json.loads(line)["vector"] for line in answers.predictions.open()]
    np.testing.assert_allclose(ours, SentenceTransformer(str(folder), device="cpu").encode(texts), atol=1e-4)
    stock, report = transformers.AutoModel.from_pretrained(folder, output_loading_info=True)
    assert not [name for name in [*report["missing_keys"], *report["unexpected_keys"]] if "pooler" not in name]
    assert stock.config.architectures == [type(stock).__name__]
    before = transformers.AutoModel.from_pretrained(source).get_input_embeddings().weight
    assert not torch.equal(stock.get_input_embeddings().weight, before)


def test_the_word_table_learns_ten_times_as_fast(flags, embedder, tmp_path):
    more = ["--max-steps", 1, "--lr-schedule", "constant", "--warmup-steps", 0, "--learning-rate", 1e-3]
    assert cli(*flags[:4], "--precision", "fp32", *more, "--output-dir", tmp_path) == 0
    before, after = load_file(embedder / "model.safetensors"), load_file(tmp_path / "model" / "model.safetensors")
    names = [f"embeddings.{kind}_embeddings.weight" for kind in ("word", "position")]
    moved = [float((after[f"bert.{name}"] - before[name]).abs().max()) for name in names]
    assert moved == pytest.approx([1e-2, 1e-3], rel=1e-3)


@pytest.mark.parametrize("more", [["--mask-rate", 0.2], ["--config", "classic"], ["--objective", "mlm"]])
def test_settings_of_masked_words_keep_that_objective(more, flags):
    job = job_of(*flags, *more, "--max-seq-length", 32, "--head-steps", 0)
    assert job.plan.first.data.objective.startswith("mlm")


def test_what_does_not_fit_is_refused(flags, embedder, tmp_path):
    with pytest.raises(UserError, match="--mask-rate has no effect with --objective contrastive"):
        job_of(*flags, "--objective", "contrastive", "--mask-rate", 0.2)
    with pytest.raises(UserError, match="learns from a cross-encoder"):
        job_of(*flags, "--objective", "contrastive", "--teacher", publish(tmp_path / "teacher"))
    (tmp_path / "one.txt").write_text("the name")
    with pytest.raises(UserError, match="has only one"):
        job_of("--init-from", embedder, "--data", tmp_path / "one.txt", *QUICK)


def test_it_can_be_rehearsed_and_fitted_into_a_budget(flags, tmp_path, capsys):
    assert cli("check", *flags, "--output-dir", tmp_path / "checked") == 0 and "contrastive" in capsys.readouterr().out
    assert cli(*flags[:4], "--budget-minutes", 0.15, "--output-dir", tmp_path / "run") == 0 and weights(
        tmp_path / "run"
    )


def test_one_held_out_passage_gives_no_score_but_a_model(flags, tmp_path):
    assert cli(*flags, "--eval-samples", 1, "--output-dir", tmp_path) == 0 and cli("report", tmp_path) == 0
    assert metrics(tmp_path)[-1]["eval_contrastive_loss"] is None and weights(tmp_path)


def test_a_model_that_training_has_ruined_is_not_written(flags, tmp_path):
    with pytest.raises(UserError, match="has diverged: its vectors are"):
        cli(*flags, "--learning-rate", 9, "--output-dir", tmp_path)
    assert not (tmp_path / "model").exists()
