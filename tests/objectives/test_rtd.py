"""Replaced-token detection, against a plain program on stock ELECTRA modules."""

import json

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from pretrain import Trainer, optim
from pretrain.engines.autograd import AutogradEngine
from pretrain.errors import UserError
from pretrain.model import Inputs, Ops, choose_ops
from pretrain.objectives.vocabulary import Decoder, sample
from pretrain.parallel import Group
from pretrain.run.health import Facts, Monitor
from tests.helpers import ROOT, cli, launch, metrics, padded, weights
from tests.kernels.interpreter import gpu_ops
from tests.model.test_parity import make_ops
from tests.model.tiny_configs import CHANGES, tiny_config
from tests.objectives.parts import (
    WORDS,
    detection,
    largest_gap,
    losses_and_gradients,
    noisy_batch,
    stock_twin,
    tiny_model,
)
from tests.published import printed, publish

CPU = torch.device("cpu")
GENERATOR = "objective.generator."


class Reference(torch.nn.Module):
    """As DeBERTa-v3's paper has it: the discriminator reads stop_gradient(the generator's table) + a difference."""

    def __init__(self, objective):
        super().__init__()
        self.generator = stock_twin(objective.generator)
        self.discriminator = stock_twin(objective.model, "ElectraForPreTraining")
        own = self.discriminator.get_input_embeddings().weight.requires_grad_(False)
        self.difference = torch.nn.Parameter(own - self.shared.detach())

    @property
    def shared(self):
        return self.generator.get_input_embeddings().weight

    def forward(self, batch):
        inputs = padded(batch, pad_id=1)
        labels, mask = inputs.pop("labels"), inputs["attention_mask"]
        generated, masked = self.generator(**inputs, labels=labels), labels != -100
        logits = F.pad(generated.logits[masked].detach(), (0, -WORDS % 128), value=-3e4)
        ids = inputs["input_ids"].masked_scatter(masked, sample(logits, torch.tensor(batch.noise[batch.targets])))
        vectors = F.embedding(ids, self.shared.detach() + self.difference)
        replaced = masked & (ids != labels)
        assert 0 < replaced.sum() < mask.sum()
        return generated.loss, self.discriminator(inputs_embeds=vectors, attention_mask=mask, labels=replaced).loss

    def named(self, of):
        """By the names that ours go by in a saved model."""
        found = {name: of(each) for name, each in self.discriminator.named_parameters() if each.requires_grad}
        found |= {GENERATOR + name: of(each) for name, each in self.generator.named_parameters()}
        return found | {"electra.embeddings.word_embeddings.weight": of(self.difference)}


def electra(kind, **changes):
    model = tiny_model("electra", **{"hidden_size": 96, "type_vocab_size": 1} | changes)
    ops = make_ops(kind, model)
    return detection(model, ops, generator_ops=ops)


@pytest.mark.parametrize("embedding_size", [16, 96])
@pytest.mark.parametrize("kind", ["kernels", "torch"])
def test_losses_and_gradients_are_those_of_stock_electra(kind, embedding_size, figure):
    objective, batch = electra(kind, embedding_size=embedding_size), noisy_batch()
    objective.ops.logit_rows = 11
    reference = Reference(objective)
    words, detected = reference(batch)
    (words + 50 * detected).backward()
    losses, gradients = losses_and_gradients(objective, batch)
    expected = reference.named(lambda each: each.grad)
    assert losses == pytest.approx([words.item(), detected.item()], abs=1e-5)
    assert gradients.keys() == expected.keys()
    # Each against its own largest gradient, since the model's are fifty times the generator's.
    parts = [{name: each for name, each in expected.items() if (GENERATOR in name) == flag} for flag in (True, False)]
    gaps = [largest_gap(gradients, part) for part in parts]
    figure(
        f"losses off by {abs(losses[0] - words.item()):.1e}, {abs(losses[1] - detected.item()):.1e}; gradients {gaps}"
    )
    assert max(gaps) < 1e-5


def test_updates_are_those_of_a_shared_table_and_a_difference():
    objective = electra("kernels")
    reference, settings = Reference(objective), {"betas": (0.9, 0.98), "weight_decay": 2.0}
    trainable = [each for each in reference.parameters() if each.requires_grad]
    groups = [{"params": [p for p in trainable if p.ndim > 1]}]
    groups += [{"params": [p for p in trainable if p.ndim == 1], "weight_decay": 0}]
    theirs = torch.optim.AdamW(groups, 1e-2, eps=1e-2, **settings)
    ours = optim.Adam(1e-2, epsilon=1e-2, max_grad_norm=None, **settings)
    trainer = Trainer(
        objective.model, AutogradEngine(objective), ours, precision="fp32", reduction="sum", group=Group()
    )
    for step in range(4):
        batch = noisy_batch(seed=step)
        trainer.step(objective.weigh([batch], Group())[0])
        words, detected = reference(batch)
        theirs.zero_grad()
        (words + 50 * detected).backward()
        theirs.step()
    torch.testing.assert_close(objective.generator.word_table, reference.shared, atol=1e-5, rtol=0)
    torch.testing.assert_close(objective.model.word_table, reference.shared + reference.difference, atol=1e-5, rtol=0)


def test_words_are_drawn_as_often_as_they_are_likely():
    bias, draws = 1.5 * torch.randn(300, generator=torch.Generator().manual_seed(0)), 60_000
    bias[[0, 127, 128, 299]] = torch.tensor([-200.0, 3, -200, 3])
    logits = Decoder(torch.zeros(300, 4), bias, Ops())(torch.zeros(1, 4)).expand(draws, -1)
    noise = torch.from_numpy(np.random.default_rng(0).integers(2**62, size=draws))
    noise[:2] = torch.tensor([0, 2**62 - 1])
    counts, expected = sample(logits, noise).bincount().numpy(), bias.double().softmax(0).numpy()
    assert len(counts) == 300 and counts[0] == counts[128] == 0
    possible = expected > 1e-20
    assert scipy.stats.chisquare(counts[possible], draws * expected[possible]).pvalue > 0.01


def test_evaluation_scores_what_the_reference_does():
    objective, batch = electra("kernels"), noisy_batch()
    with objective.evaluating():
        sums, expected = objective.evaluation_sums(Inputs.of(batch, CPU)), Reference(objective)(batch)
    found = [total / count for total, count in (sums["generator_loss"], sums["rtd_loss"])]
    assert found == pytest.approx([each.item() for each in expected], abs=1e-5)
    assert objective.derived({"eval_replaced_share": 0.25}) == {"eval_rtd_baseline": pytest.approx(0.562335)}


def test_a_micro_batch_without_masks_trains_the_model_alone():
    losses, gradients = losses_and_gradients(electra("kernels"), noisy_batch(rate=0))
    assert losses[0] == 0 < losses[1] and gradients and not any(GENERATOR in name for name in gradients)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run for real in test_on_gpus.py")
def test_the_gpu_kernels_agree_with_filler_in_the_batch():
    objective, batch = electra("torch", num_hidden_layers=1, hidden_size=32), noisy_batch([9, 6])
    expected_losses, expected = losses_and_gradients(objective, batch)
    with gpu_ops() as ops:
        objective.ops = objective.generator_ops = ops
        losses, gradients = losses_and_gradients(objective, batch, pad=True, scale=16)
    assert losses == pytest.approx(expected_losses, abs=5e-3) and largest_gap(gradients, expected) < 0.01


_QUICK = ("bert", "roberta", "distilbert", "modernbert", "deberta-v2 v3", "bert untied")


@pytest.mark.parametrize(
    "case", [*_QUICK, *(pytest.param(each, marks=pytest.mark.long) for each in CHANGES if each not in _QUICK)]
)
def test_every_family_gets_a_gradient_for_all_that_it_trains(case):
    model = tiny_model(case)
    objective = detection(model, choose_ops(model.config, CPU, torch.float32))
    losses, gradients = losses_and_gradients(objective, noisy_batch([16, 16]))
    trained = {model.config.stock_name(name) for name, each in model.named_parameters() if each.requires_grad}
    assert np.isfinite(losses).all() and gradients.keys() == trained and model.word_table.grad.any()


@pytest.fixture(scope="module")
def flags(small):
    return [*small, "--objective=rtd", "--max-steps=30", "--optimizer=muon"]


@pytest.fixture(scope="module")
def whole(flags, tmp_path_factory):
    cli(*flags, "--output-dir", run := tmp_path_factory.mktemp("rtd") / "run")
    return run


def test_a_resumed_run_has_the_same_bits(flags, whole, tmp_path, capsys):
    for more in (["--stop-at-step=13"], []):
        cli(*flags, "--output-dir", tmp_path, *more)
    generators = [(run / "model" / "objective.safetensors").read_bytes() for run in (whole, tmp_path)]
    assert weights(tmp_path) == weights(whole) and generators[0] == generators[1]
    assert metrics(tmp_path, "rtd_loss") == metrics(whole, "rtd_loss")
    assert "how sure the model is" in (closing := capsys.readouterr().out) and "%]" in closing
    cli("report", tmp_path)
    last, report = metrics(whole)[-1], capsys.readouterr().out
    assert f"generator_loss {last['eval_generator_loss']:.3f}" in report
    assert f"rtd_loss {last['eval_rtd_loss']:.3f} (a blind guess: {last['eval_rtd_baseline']:.3f})" in report


def test_ranks_and_micro_batches_only_split_the_work(small, tmp_path):
    run = [*small, "--objective=rtd", "--max-steps=6", "--dropout=0", "--precision=fp32", "--epsilon=1e-3"]
    cli(*run, "--output-dir", tmp_path / "one")
    launch("-m", "pretrain", *run, "--zero", "--micro-batch-size=2", "--output-dir", tmp_path / "two", ranks=2)
    for name in ("generator_loss", "rtd_loss", "grad_norm"):
        assert metrics(tmp_path / "two", name) == pytest.approx(metrics(tmp_path / "one", name), rel=1e-4)


def test_the_result_has_a_whole_body_and_no_stale_head(whole, tmp_path, capsys):
    _, report = transformers.AutoModel.from_pretrained(whole / "model", output_loading_info=True)
    assert not report["missing_keys"]
    assert not any("cls.predictions" in name for name in load_file(whole / "model" / "model.safetensors"))
    with pytest.raises(UserError, match="no masked-word head"):
        cli("evaluate", whole, "--data", ROOT / "data/samples/prose.txt")
    rows = [f"the {word} statement {n}\t{word}" for n in range(32) for word in ("class", "import")]
    (table := tmp_path / "table.tsv").write_text("\n".join(["text\tlabel", *rows]))
    arguments = "--train", table, "--test", table, "--device=cpu", "--learning-rate=3e-3", "--epochs=20"
    assert printed(capsys, "finetune", whole, *arguments)["accuracy"] == 1


def test_a_second_run_continues_the_objective_the_head_and_the_generator(whole, small, tmp_path):
    cli("--init-from", whole, *small[2:4], *small[6:], "--max-steps=1", "--learning-rate=0", "--output-dir", tmp_path)
    before, after = metrics(whole)[-1], metrics(tmp_path)[-1]
    for name in ("eval_generator_loss", "eval_rtd_loss"):
        assert after[name] == pytest.approx(before[name], abs=1e-3)


@pytest.mark.parametrize("family", ["electra", "deberta-v2"])
def test_a_published_discriminator_is_continued_with_a_new_generator(family, small, tmp_path):
    """The model stands still while what is new is fitted, so with no learning rate it comes out as it went in."""
    source = publish(tmp_path / "source", "bert")
    values = tiny_config(family + " v3" * (family != "electra"))
    values["vocab_size"] = json.loads((source / "config.json").read_text())["vocab_size"]
    kind = transformers.ElectraForPreTraining if family == "electra" else transformers.DebertaV2Model
    (old := kind(transformers.AutoConfig.for_model(**values))).save_pretrained(source)
    run = ["--init-from", source, *small[2:4], *small[6:], "--objective=rtd", "--max-steps=1", "--learning-rate=0"]
    # A new generator knows the words' frequencies. From this text it can soon learn more.
    (text := tmp_path / "a.txt").write_text("\n\n".join(f"{word} " * n for word in "abcd" for n in range(20, 60)))
    run += ["--data", text]
    cli(*run, "--head-steps=60", "--output-dir", tmp_path / "run")
    new, report = kind.from_pretrained(tmp_path / "run" / "model", output_loading_info=True)
    assert not report["missing_keys"]
    assert json.loads((tmp_path / "run/model/config.json").read_text())["architectures"] == [kind.__name__]
    torch.testing.assert_close(new.state_dict(), old.state_dict(), atol=1e-7, rtol=0)
    cli(*run, "--head-steps=0", "--output-dir", tmp_path / "unfitted")
    fitted, unfitted = (metrics(tmp_path / each)[-1] for each in ("run", "unfitted"))
    assert fitted["eval_generator_loss"] < unfitted["eval_generator_loss"] - 0.1


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--engine=onnxruntime"], "cannot train this model or objective"),
        (["--objective=rtd+nsp"], "should be"),
        (["--objective=mlm", "--generator-width=64"], "--generator-width has no effect without --objective rtd"),
        (["--teacher=any"], "--teacher teaches masked words"),
        (["--data", ROOT / "data/samples/hdf5/sample_training_0.hdf5", "--max-seq-length=128",
          "--tokenizer", ROOT / "data/samples/hdf5/vocab.txt"], "not HDF5 shards"),
    ],
)  # fmt: skip
def test_what_cannot_work_is_refused(flags, more, message, tmp_path):
    with pytest.raises(UserError, match=message):
        cli(*flags, *more, "--output-dir", tmp_path)


@pytest.mark.parametrize(("late_loss", "standing"), [(0.3, []), (0.352, ["at_baseline"])])
def test_a_model_that_collapses_is_noticed_though_its_generator_learns(late_loss, standing):
    monitor = Monitor(Facts(max_steps=600, unigram_loss=6.5))
    for step in range(1, 601):
        row = {"step": step, "generator_loss": 5 - step / 1000, "rtd_loss": 0.3, "loss_scale": 1.0, "tokens": 4096}
        row |= {"seconds": 0.2, "data_seconds": 0.0, "compute_seconds": 0.2}
        if step % 100 == 0:
            row |= {"eval_generator_loss": row["generator_loss"], "eval_rtd_loss": late_loss if step > 400 else 0.3}
            row |= {"eval_rtd_baseline": 0.35, "unigram_loss": 6.5}
        monitor.observe(row)
    assert monitor.standing() == standing
