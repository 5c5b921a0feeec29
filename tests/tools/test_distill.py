"""The `distill` command, held to the stock libraries."""

import json
import subprocess
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer

import pretrain
from pretrain.commands.distill import texts as reading
from pretrain.commands.distill.student import imitation
from pretrain.commands.distill.variants import with_variants
from pretrain.config.saved_model import SavedModelSettings
from pretrain.errors import UserError
from pretrain.model.transfer.resize import spread_layers
from pretrain.parallel import Group
from pretrain.tasks.encoding import encode_texts
from pretrain.tasks.trained import open_trained
from tests.helpers import DEVICES, launch
from tests.published import publish
from tests.tasks.models import EVERY_FAMILY, published
from tests.tasks.test_sentence_models import PROMPTS, edit, pairs
from tests.tools.test_predict import CLASSIFIER, TAGGER, TAGS, texts

DEEP = {"num_hidden_layers": 4, "initializer_range": 0.1}
TEXTS = texts(600)


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    return {"data": tmp_path / "texts.txt", "layers": 2, "output_dir": tmp_path / "student", "device": "cpu"}


def embedder(folder):
    from sentence_transformers.sentence_transformer import modules

    body = modules.Transformer(str(publish(folder / "body", kind="AutoModel", **DEEP)), max_seq_length=40)
    parts = [body, modules.Pooling(32), modules.Dense(32, 16), modules.Normalize()]
    SentenceTransformer(modules=parts, device="cpu", **PROMPTS).save(str(folder), create_model_card=False)
    return folder


@torch.no_grad()
def logits(folder, kind, own=TEXTS[:100]):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(own, padding=True, truncation=True, return_tensors="pt")
    found = getattr(transformers, kind).from_pretrained(folder)(**inputs).logits
    return found if kind == CLASSIFIER else found[inputs.attention_mask.bool()]


def test_the_first_and_the_last_layer_are_kept():
    assert [spread_layers(*pair) for pair in ((6, 3), (6, 2), (12, 4), (2, 1))] == [
        [0, 2, 5],
        [0, 5],
        [0, 3, 7, 11],
        [1],
    ]


@pytest.mark.parametrize("family", [*EVERY_FAMILY, "albert", "mpnet"])
def test_the_student_begins_as_those_layers_of_the_teacher(family, flags, tmp_path):
    teacher = published(tmp_path / "teacher", family, kind=CLASSIFIER, id2label={0: "no", 1: "yes"}, **DEEP)
    result = pretrain.distill(teacher, **flags, epochs=0.05, learning_rate=1e-12)
    before, after = (load_file(each / "model.safetensors") for each in (teacher, result.output_dir))
    for name, tensor in after.items():
        torch.testing.assert_close(
            tensor, before[name.replace(".layer.1.", ".layer.3.").replace(".layers.1.", ".layers.3.")]
        )
    config = transformers.AutoConfig.from_pretrained(result.output_dir)
    assert (config.num_hidden_layers, config.id2label, result.layers) == (2, {0: "no", 1: "yes"}, [0, 3])
    assert family != "modernbert" or config.layer_types == ["full_attention"] * 2


@pytest.mark.parametrize(
    ("kind", "options", "task"),
    [
        (CLASSIFIER, {"num_labels": 3}, "classes"),
        (CLASSIFIER, {"num_labels": 4, "problem_type": "multi_label_classification"}, "labels"),
        (CLASSIFIER, {"num_labels": 1, "problem_type": "regression"}, "score"),
        (TAGGER, TAGS, "tags"),
    ],
)
def test_in_stock_transformers_it_has_come_closer_to_the_teacher(kind, options, task, flags, tmp_path):
    teacher = publish(
        tmp_path / "teacher", kind=kind, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **DEEP | options
    )
    pretrain.distill(teacher, **flags | {"output_dir": tmp_path / "cut"}, epochs=0.01, learning_rate=1e-12)
    result = pretrain.distill(teacher, **flags, epochs=6, learning_rate=2e-3)
    theirs, cut, student = (logits(each, kind) for each in (teacher, tmp_path / "cut", result.output_dir))
    centred = 1 if task in ("classes", "tags") else 0  # a softmax ignores what all classes share
    cut, student = ((each - theirs) - centred * (each - theirs).mean(1, keepdim=True) for each in (cut, student))
    assert result.task == task and student.square().mean() < 0.5 * cut.square().mean() and result.agreement > 0.6


@pytest.mark.parametrize("device", DEVICES)
def test_an_embedder_keeps_its_modules_and_both_are_scored(device, flags, tmp_path):
    teacher, test = embedder(tmp_path / "teacher"), pairs(tmp_path, "test", 30)[0]
    flags |= {"device": device, "epochs": 1 if device == "cpu" else 0.1}  # the simulated device is slow
    result = pretrain.distill(teacher, **flags, test=test, learning_rate=3e-3)
    for name, folder in (("teacher", teacher), ("student", result.output_dir)):
        stock, rows = SentenceTransformer(str(folder), device="cpu"), [json.loads(line) for line in test.open()]
        scores = stock.similarity(
            stock.encode_query([r["query"] for r in rows]), stock.encode_document([r["passage"] for r in rows])
        )
        ranks = (scores > scores.diagonal()[:, None]).sum(1)
        expected = float(((ranks < 10) / (ranks + 2).log2()).mean())
        assert getattr(result, name)["scores"]["ndcg_at_10"] == pytest.approx(
            expected, abs=1e-5 if device == "cpu" else 0.05
        )
    assert result.kept == pytest.approx(
        result.student["scores"]["ndcg_at_10"] / result.teacher["scores"]["ndcg_at_10"], abs=1e-4
    )
    assert (
        result.agreement_by == "cosine"
        and result.agreement > 0.8
        and "Student" in (result.output_dir / "README.md").read_text()
    )


def test_a_reranker_learns_on_pairs_that_are_made_of_plain_text(flags, tmp_path):
    teacher = publish(tmp_path / "teacher", kind=CLASSIFIER, num_labels=1, hidden_dropout_prob=0, **DEEP)
    edit(teacher / "tokenizer_config.json", {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]})
    edit(teacher / "config.json", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"})
    result, asked = pretrain.distill(teacher, **flags, epochs=3, learning_rate=2e-3), list(pairwise(TEXTS[:99]))
    theirs, ours = (CrossEncoder(str(each), device="cpu").predict(asked) for each in (teacher, result.output_dir))
    assert result.task == "rerank" and np.corrcoef(theirs, ours)[0, 1] > 0.7 and abs(theirs.mean() - ours.mean()) < 0.1


def test_the_losses_are_zero_only_at_the_teachers_answers():
    theirs = torch.randn(9, 3, generator=torch.Generator().manual_seed(0))
    for task in ("classes", "labels", "score", "search"):
        loss = imitation(task, theirs).loss
        assert loss(theirs, theirs) == pytest.approx(0, abs=1e-5) and loss(theirs.flip(0), theirs) > 1
    expected = torch.distributions.kl_divergence(
        *(torch.distributions.Bernoulli(logits=x / 2) for x in (theirs, -theirs))
    )
    assert imitation("labels", theirs).loss(-theirs, theirs) == pytest.approx(4 * float(expected.sum()), rel=1e-4)


def test_two_ranks_train_as_one_does(flags, tmp_path):
    teacher, flags = embedder(tmp_path / "teacher"), flags | {"epochs": 0.2, "test": pairs(tmp_path, "test", 9)[0]}
    alone = pretrain.distill(teacher, **flags | {"output_dir": tmp_path / "alone"})
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    together = json.loads(launch("-m", "pretrain", "distill", teacher, *words, ranks=2, stderr=subprocess.DEVNULL))
    assert together["agreement"] == pytest.approx(alone.agreement, abs=1e-4)
    assert together["student"]["scores"] == alone.student["scores"]


def test_variants_are_new_texts_that_fit_the_model(tmp_path):
    setup = open_trained(str(publish(tmp_path, kind=CLASSIFIER)), SavedModelSettings(), Group(), 16).setup
    plain, tokenizer = encode_texts(setup.tokenizer, setup.config, [TEXTS], 16), setup.tokenizer
    varied = with_variants(plain, setup, 2 * len(plain.ids), 0)
    rows = [tuple(ids) for ids in np.split(varied.ids, varied.offsets[1:-1])]
    assert 2.5 < len(varied.ids) / len(plain.ids) < 3.1 and (varied.ids[: len(plain.ids)] == plain.ids).all()
    assert all(len(ids) <= 16 and (ids[0], ids[-1]) == (tokenizer.cls_id, tokenizer.sep_id) for ids in rows)
    assert tokenizer.ordinary[varied.ids].sum() == len(varied.ids) - 2 * len(varied)
    assert (
        len(set(rows[600:]) - set(rows[:600])) > 0.7 * len(rows[600:]) and with_variants(plain, setup, -9, 0) is plain
    )


def test_of_too_much_text_it_keeps_a_sample_that_does_not_depend_on_the_order(monkeypatch):
    monkeypatch.setattr(reading, "_MOST_ROWS", 100)
    rows = [(str(number),) for number in range(5000)]
    kept = reading._sample(rows)
    assert 50 < len(kept) <= 100 and kept == reading._sample(rows[::-1] * 2)


def test_what_cannot_be_distilled_is_refused_before_any_work(flags, tmp_path):
    teacher = publish(tmp_path / "teacher", kind=CLASSIFIER, **DEEP)
    (tmp_path / "few.txt").write_text("the name\n" * 99)
    for model, more, message in [
        (teacher, {"layers": 4}, "must be fewer than the 4"),
        (teacher, {"data": tmp_path / "few.txt"}, "has 1 different texts"),
        (teacher, {"output_dir": teacher}, "already exists"),
        (teacher, {"test": tmp_path / "absent.csv"}, "absent.csv"),
        (publish(tmp_path / "plain", **DEEP), {}, "has no task yet"),
        (publish(tmp_path / "answers", kind="AutoModelForQuestionAnswering", **DEEP), {}, "answers questions"),
    ]:
        with pytest.raises(UserError, match=message):
            pretrain.distill(model, **flags | more)
    assert not flags["output_dir"].exists()
