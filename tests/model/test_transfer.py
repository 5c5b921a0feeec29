"""Starting from a model with other words, positions, depth or width."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml
from safetensors.torch import load_file, save_file

from pretrain.config.data import DataSettings
from pretrain.data import load_data
from pretrain.model.transfer import new_tokenizer
from pretrain.parallel import Group
from tests.helpers import SMALL_MODEL, cli, hub_model, metrics, padded, shared, weights
from tests.published import TEXT, TINY_BERT, publish

SHORT = ["--max-seq-length", 32, "--global-batch-size", 4, "--eval-samples", 8, "--max-steps", 2, "--device", "cpu"]
IDS = torch.arange(5, 65)[None]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT)
    return path


def stock(folder):
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.requires_grad_(False)


def untrained(source, text, *flags):
    """The first weights of a run that is stopped and resumed, in stock `transformers`."""
    run = source.with_name("run")
    for more in (["--stop-at-step", 1], []):
        cli("--init-from", source, "--data", text, *SHORT, *flags, *more, "--learning-rate", 0, "--output-dir", run)
    return stock(run / "model")


@pytest.mark.parametrize("family", ["bert", "roberta", "mpnet"])
def test_a_longer_model_keeps_its_outputs_on_short_text(family, text, tmp_path):
    source = publish(tmp_path / "source", family)
    longer = untrained(source, text, "--max-positions", 200, "--max-seq-length", 200)
    assert torch.equal(longer(IDS).logits, stock(source)(IDS).logits)
    assert longer(torch.arange(5, 205)[None]).logits.isfinite().all()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model").model_max_length == 200


def test_sinusoids_in_a_position_table_are_continued(text, tmp_path):
    angles = torch.arange(600)[:, None] * torch.tensor([0.21, 0.5, 1.3])
    table = torch.cat([angles.cos(), angles.sin()], 1) @ torch.randn(6, 32, generator=torch.Generator().manual_seed(0))
    path = publish(tmp_path / "source", max_position_embeddings=256) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"bert.embeddings.position_embeddings.weight": table[:256].clone()}, path)
    found = untrained(path.parent, text, "--max-positions", 600).bert.embeddings.position_embeddings.weight
    assert F.cosine_similarity(found, table).min() > 0.9


@pytest.mark.parametrize(("family", "kind"), [("bert", "wordpiece"), ("roberta", "wordpiece"), ("mpnet", "bpe")])
def test_shared_tokens_keep_their_vectors_under_a_new_tokenizer(family, kind, text, tmp_path):
    source = publish(tmp_path / "source", family)
    after = untrained(source, text, "--new-tokenizer", "--tokenizer-type", kind, "--vocab-size", 700)
    old, new = map(transformers.AutoTokenizer.from_pretrained, (source, tmp_path / "run/model"))
    before, table = stock(source).get_input_embeddings().weight, after.get_input_embeddings().weight
    assert len(new) == len(table) == 700 and after.config.pad_token_id == new.pad_token_id
    for word in (" the", " object", " is"):
        (theirs,), (ours,) = (each.encode(word, add_special_tokens=False) for each in (old, new))
        assert torch.equal(table[ours], before[theirs])
    assert torch.equal(table[new.mask_token_id], before[old.mask_token_id]) and table.isfinite().all()


def test_a_new_word_starts_near_the_known_words_that_it_is_used_like(tmp_path):
    source, rng = publish(tmp_path / "source"), np.random.default_rng(0)
    old = transformers.AutoTokenizer.from_pretrained(source)
    known = [word for word in sorted(old.get_vocab()) if word.isalpha() and len(word) > 1]
    kinds = [[*known[::2], "zebra"], [*known[1::2], "quokka"]]
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    for sign, words in zip((1, -1), kinds, strict=True):
        tensors["bert.embeddings.word_embeddings.weight"][old.convert_tokens_to_ids(words[:-1]), 0] = sign
    save_file(tensors, source / "model.safetensors")
    (tmp_path / "text.txt").write_text("\n\n".join(" ".join(rng.choice(kinds[n % 2], 30)) for n in range(1000)))
    table = untrained(source, tmp_path / "text.txt", "--new-tokenizer", "--vocab-size", 2000).get_input_embeddings()
    new = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    zebra, quokka = table.weight[new.encode("zebra quokka", add_special_tokens=False), 0]
    assert zebra > 0.3 and quokka < -0.3


def resized(source, text, **shape):
    source.with_name("shape.json").write_text(json.dumps(shape))
    return untrained(source, text, "--resize", "--model", source.with_name("shape.json"))


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
@pytest.mark.parametrize("width", [2, 3])
def test_a_model_that_grows_by_whole_widths_keeps_its_outputs(family, width, text, tmp_path):
    source = publish(tmp_path / "source", family, cls_token_id=0, sep_token_id=2, bos_token_id=0, eos_token_id=2)
    shape = {name: width * size for name, size in SMALL_MODEL.items()} | {"num_hidden_layers": 2}
    larger = resized(source, text, **shape)
    assert larger.config.to_dict().items() >= shape.items()
    torch.testing.assert_close(larger(IDS).logits, stock(source)(IDS).logits, atol=2e-3, rtol=0)


def test_a_deeper_model_stacks_the_layers_and_learns_at_a_new_models_rate(text, tmp_path):
    source = publish(tmp_path / "source")
    deeper = resized(source, text, num_hidden_layers=5)
    ours, theirs = ([layer.output.dense.weight for layer in m.bert.encoder.layer] for m in (deeper, stock(source)))
    torch.testing.assert_close(ours, (theirs * 3)[:5])
    flags = ["--model", tmp_path / "shape.json", "--data", text, *SHORT]
    cli(*flags, "--init-from", source, "--resize", "--output-dir", tmp_path / "grown")
    cli(*flags[2:], "--model", source, "--vocab-size", 400, "--output-dir", tmp_path / "new")
    grown, new = (yaml.safe_load((tmp_path / name / "config.yaml").read_text()) for name in ("grown", "new"))
    assert grown["learning_rate"] == new["learning_rate"]


def test_a_smaller_model_takes_a_part_of_the_weights(text, tmp_path):
    source = publish(tmp_path / "source", num_hidden_layers=4)
    smaller, whole = resized(source, text, num_hidden_layers=2, hidden_size=16, num_attention_heads=1), stock(source)
    assert torch.equal(smaller.get_input_embeddings().weight, whole.get_input_embeddings().weight[:, :16])
    ours, theirs = (model.bert.encoder.layer[0].attention.self.key.weight for model in (smaller, whole))
    assert len(smaller.bert.encoder.layer) == 2 and torch.equal(ours, theirs[:16, :16])


def test_a_grown_model_repeats_and_its_copies_learn_apart(text, tmp_path):
    flags = ["--init-from", publish(tmp_path / "source"), "--resize", "--model", "tiny", "--data", text, *SHORT]
    for name in ("one", "two"):
        cli(*flags, "--dropout", 0, "--learning-rate", 1e-2, "--max-steps", 4, "--output-dir", tmp_path / name)
    table = stock(tmp_path / "one/model").bert.embeddings.position_embeddings.weight
    assert weights(tmp_path / "one") == weights(tmp_path / "two")
    assert (table[:32, :32] - table[:32, 32:64]).abs().mean() > 1e-3


@pytest.mark.long
def test_the_tiny_published_bert_learns_2048_positions_in_200_steps(tmp_path, figure):
    books, name = shared("data/gutenberg"), hub_model(TINY_BERT)
    held_out, run = books / "austen-persuasion.txt", tmp_path / "run"
    flags = ["--config=classic", "--init-from", name, "--data", books, "--document-break", "file"]
    flags += ["--eval-data", held_out]
    flags += ["--max-positions", 2048, "--max-seq-length", 2048, "--global-batch-size", 1, "--eval-samples", 2]
    cli(*flags, "--max-steps", 1, "--learning-rate", 0, "--output-dir", tmp_path / "start")
    assert torch.equal(stock(tmp_path / "start/model")(IDS).logits, stock(name)(IDS).logits)
    cli(*flags, "--max-steps", 200, "--output-dir", run)

    reading = {"tokenizer": name, "document_break": "file", "objective": "mlm", "max_seq_length": 2048}
    data = load_data(DataSettings(data=[str(books)], eval_data=[str(held_out)], **reading), Group())
    model, losses, places = stock(run / "model"), [], []
    for batch in data.eval_sets["austen-persuasion"].batches(0, 1, 1):
        hidden = model.bert(padded(batch)["input_ids"])[0][0, batch.targets]
        losses.append(F.cross_entropy(model.cls(hidden), torch.tensor(batch.labels), reduction="none").numpy())
        places.append(batch.targets)
    loss, is_new = np.concatenate(losses), np.concatenate(places) >= 512
    figure(f"loss before position 512: {loss[~is_new].mean():.3f}; beyond: {loss[is_new].mean():.3f}")
    assert abs(loss[is_new].mean() - loss[~is_new].mean()) < 0.1 and loss.mean() < 4.6


@pytest.mark.long
def test_a_new_tokenizer_does_better_in_200_steps_than_random_vectors_in_600(tmp_path, monkeypatch, figure):
    flags = ["--init-from", hub_model(TINY_BERT), "--data", shared("data/biomedical"), "--new-tokenizer"]
    flags += ["--vocab-size", 8192, "--global-batch-size", 8, "--eval-samples", 256, "--eval-every", 600]
    flags += ["--config", "classic"]
    cli(*flags, "--max-steps", 200, "--output-dir", tmp_path / "ours")

    def random(table, is_shared, *_):  # the shared tokens and the calibrated bias stay, to make it a hard rival
        return table.where(is_shared[:, None], 0.02 * torch.randn(table.shape, generator=torch.Generator()))

    monkeypatch.setattr(new_tokenizer, "_guessed", random)
    cli(*flags, "--max-steps", 600, "--output-dir", tmp_path / "random")
    ours, theirs = (metrics(tmp_path / name)[-1]["eval_mlm_loss"] for name in ("ours", "random"))
    figure(f"{ours:.3f} after 200 steps, against {theirs:.3f} after 600")
    assert ours < theirs


@pytest.mark.parametrize(
    ("family", "flags", "is_cased"), [("roberta", [], True), ("roberta", ["--no-cased"], False), ("bert", [], False)]
)
def test_a_new_tokenizer_has_the_case_of_the_model(family, flags, is_cased, text, tmp_path, caplog):
    untrained(publish(tmp_path / "source", family), text, "--new-tokenizer", "--vocab-size", 700, *flags)
    upper, lower = transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / "model")(["The", "the"]).input_ids
    assert (upper != lower) == is_cased == yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["cased"]
    assert ("tells capitals from small letters" in caplog.text) == bool(flags)
