"""Continuing a published model, and extending its vocabulary."""

import json
import logging
import shutil

import pytest
import tokenizers
import torch
import transformers

from pretrain.config.data import DataSettings
from pretrain.data import load_tokenizer
from pretrain.data.tokenize.extend import extend_tokenizer
from pretrain.data.tokenize.loading import BERT_ROLES, word_piece
from pretrain.errors import UserError
from pretrain.parallel import Group
from tests.helpers import cli, hub_model, launch, metrics, shared, weights
from tests.published import BASES, FAMILIES, TEXT, TINY_BERT, printed, publish

SHORT = ["--max-seq-length", 32, "--global-batch-size", 4, "--eval-samples", 8, "--max-steps", 4, "--device", "cpu"]
DOMAIN = ["thrombosis", "warfarin", "embolus"]
SENTENCE = "The naïve CAFÉ in 東京 sold warfarin, for thrombosis; don't ask."


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "notes.txt"
    notes = (f"{n} is a thrombosis, and an embolus. It is on warfarin.\n\n" for n in range(200))
    path.write_text(TEXT[:3000] + "".join(notes))
    return path


def stock(folder):
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_starts_from_the_very_weights_and_tokenizer(family, corpus, tmp_path):
    source, run = publish(tmp_path / "source", family), tmp_path / "run"
    cli("--init-from", source, "--data", corpus, *SHORT, "--learning-rate", 0, "--output-dir", run)
    (before, old), (after, new) = stock(source), stock(run / "model")
    torch.testing.assert_close(after.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert new(SENTENCE, SENTENCE)["input_ids"] == old(SENTENCE, SENTENCE)["input_ids"]
    first = json.loads((run / "status.json").read_text())["eval_before"]
    assert first["eval_mlm_loss"] == metrics(run)[-1]["eval_mlm_loss"]


def test_new_heads_are_named(corpus, tmp_path, caplog):
    caplog.set_level(logging.INFO, "pretrain")
    source = publish(tmp_path / "source", kind="AutoModel")
    cli("--init-from", source, "--data", corpus, *SHORT, "--output-dir", tmp_path / "run")
    assert "lacks them: masked-word head, next-sentence head\n" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--objective", "mlm+nsp"], "roberta model cannot take sentence pairs"),
        (["--max-seq-length", 65], "beyond the model's 64 positions"),
        (["--model", "mini"], "is not the shape of"),
    ],
)
def test_settings_that_do_not_suit_the_model_are_refused(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        cli("--init-from", publish(tmp_path / "source", "roberta"), *SHORT, *flags, "--output-dir", tmp_path / "run")


@pytest.mark.parametrize("family", FAMILIES)
def test_new_words_are_whole_tokens_that_start_from_their_pieces(family, corpus, tmp_path):
    source, run = publish(tmp_path / "source", family), tmp_path / "run"
    cli("--init-from", source, "--extend-vocab", 3, "--data", corpus, *SHORT, "--learning-rate", 0, "--output-dir", run)
    (before, old), (after, new) = stock(source), stock(run / "model")
    assert len(new) == len(old) + 3 == after.config.vocab_size
    assert new.get_vocab().items() > old.get_vocab().items()
    assert new.get_added_vocab() == old.get_added_vocab()
    old_table, new_table = (model.get_input_embeddings().weight for model in (before, after))
    assert torch.equal(new_table[: len(old)], old_table)
    for word in DOMAIN:
        pieces, (id,) = (each.encode(f" {word}", add_special_tokens=False) for each in (old, new))
        torch.testing.assert_close(new_table[id], old_table[pieces].mean(0))
        assert id in new.encode(f"It is {word}, then.")
        assert new.encode(f"an anti{word}") == old.encode(f"an anti{word}")
    assert new.decode(new.encode(SENTENCE)) == old.decode(old.encode(SENTENCE))
    assert new.encode(SENTENCE)[1:-1] == load_tokenizer(run).encode([SENTENCE])[0].tolist()


def test_an_extended_run_repeats_and_resumes_without_its_source(corpus, tmp_path):
    source, whole, broken = publish(tmp_path / "source"), tmp_path / "whole", tmp_path / "broken"
    flags = ["--init-from", source, "--tokenizer", source, "--data", corpus, *SHORT, "--extend-vocab", 2]
    cli(*flags, "--output-dir", whole, "--cache-dir", tmp_path / "first")
    cli(*flags, "--output-dir", broken, "--cache-dir", tmp_path / "second", "--stop-at-step", 2)
    with pytest.raises(UserError, match=r"has not finished \(stopped\)"):
        cli("--init-from", broken, *SHORT, "--output-dir", tmp_path / "next")
    with pytest.raises(UserError, match="--extend-vocab 2, not 6"):
        cli(*flags[:-1], 6, "--output-dir", broken)
    source.rename(tmp_path / "moved")
    cli(*flags, "--output-dir", broken, "--cache-dir", tmp_path / "third")
    assert weights(broken) == weights(whole)


def extended(backend, text, folder, count=10, **settings):
    (folder / "text.txt").write_text(text)
    backend.save(str(folder / "tokenizer.json"))
    settings = DataSettings(**{"data": [str(folder / "text.txt")]} | settings)
    return load_tokenizer(extend_tokenizer(load_tokenizer(folder), count, settings, Group())[0])


def letters(*more):
    words = [*BERT_ROLES.values(), *"abcdef", *(f"##{letter}" for letter in "abcdef"), *more]
    return word_piece(words, lowercase=True, strip_accents=True)


def test_a_word_that_would_break_up_another_is_passed_over(tmp_path, caplog):
    # "ab" would turn a + ##bcde into ab + ##c + ##d + ##e, and "de" would make d + ##ex unknown.
    tokenizer = extended(letters("##bcde", "##ex"), "ab de fa " * 20 + "abcde dex cab", tmp_path)
    assert [tokenizer.token(id) for id in range(19, tokenizer.vocab_size)] == ["fa"]
    assert "only 1 split words" in caplog.text


def test_added_tokens_keep_their_ids(tmp_path):
    backend = letters()
    backend.add_tokens(["ef"])
    tokenizer = extended(backend, "abc ef " * 20, tmp_path)
    assert tokenizer.encode(["ef abc"])[0].tolist() == [17, 18]


def test_evaluation_text_adds_no_words(tmp_path):
    (held_out := tmp_path / "held-out.txt").write_text("fed " * 50)
    files = [str(tmp_path / "text.txt"), str(held_out)]
    assert extended(letters(), "abc " * 20, tmp_path, 1, data=files, eval_data=files[1:]).token(17) == "abc"


def test_what_cannot_be_extended_is_refused_by_name(corpus, tmp_path):
    backend = letters()
    backend.model = tokenizers.models.WordLevel(backend.get_vocab(), "[UNK]")
    with pytest.raises(UserError, match="cannot extend a WordLevel tokenizer"):
        extended(backend, "abc " * 20, tmp_path)
    flags = ["--extend-vocab", 5, *SHORT, "--output-dir", tmp_path / "run"]
    with pytest.raises(UserError, match="needs --init-from"):
        cli(*flags)
    source = publish(tmp_path / "source")
    cli("prepare", "--data", corpus, "--tokenizer", source, "--output-dir", tmp_path / "prepared")
    with pytest.raises(UserError, match="needs the raw text"):
        cli(*flags, "--init-from", source, "--data", tmp_path / "prepared")


def test_other_families_and_wrong_names_on_the_hub_are_refused(tmp_path):
    with pytest.raises(UserError, match="is a gpt2 model"):
        cli("--init-from", hub_model("openai-community/gpt2"), "--output-dir", tmp_path)
    with pytest.raises(UserError, match="which is no folder, from the hub"):
        cli("--init-from", f"{TINY_BERT}-typo", "--output-dir", tmp_path)


@pytest.mark.parametrize("name", [TINY_BERT, *(pytest.param(name, marks=pytest.mark.long) for name in BASES)])
def test_a_published_model_still_fills_masks_in_stock_transformers(name, corpus, tmp_path):
    flags = ["--data", corpus, *SHORT, "--learning-rate", 1e-5, "--extend-vocab", 2, "--output-dir", tmp_path]
    cli("--init-from", hub_model(name), *flags)
    fill, old = transformers.pipeline("fill-mask", tmp_path / "model"), transformers.AutoTokenizer.from_pretrained(name)
    shutil.rmtree(tmp_path / "checkpoints")
    plain = f"{SENTENCE.replace('warfarin', 'tea').replace('thrombosis', 'two')} {TEXT[:2000]}"
    assert fill.tokenizer(plain, plain)["input_ids"] == old(plain, plain)["input_ids"]
    assert sum(id >= len(old) for id in fill.tokenizer.encode(" ".join(["a", *DOMAIN]))) == 2
    guesses = fill(f"He was born in New {old.mask_token} City.")
    assert guesses[0]["token_str"].strip().lower() == "york"


@pytest.mark.long
def test_two_ranks_continue_a_cached_hub_model_offline(corpus, tmp_path):
    flags = ["--init-from", hub_model(TINY_BERT), "--data", corpus, *SHORT, "--extend-vocab", 3, "--dropout", 0]
    flags += ["--sampled-softmax", 0]
    cli(*flags, "--output-dir", tmp_path / "one", "--cache-dir", tmp_path / "first")
    flags += ["--output-dir", tmp_path / "two", "--cache-dir", tmp_path / "second"]
    launch("-m", "pretrain", *flags, ranks=2, env={"HF_HUB_OFFLINE": "1"})
    assert metrics(tmp_path / "two", "loss") == pytest.approx(metrics(tmp_path / "one", "loss"), abs=0.01)


@pytest.mark.long
def test_600_steps_on_old_novels_lower_the_loss_on_another(tmp_path, capsys):
    books = shared("data/gutenberg")
    held_out = books / "austen-persuasion.txt"
    flags = ["--data", books, "--eval-data", held_out, "--max-steps", 600, "--output-dir", tmp_path]
    cli("--init-from", hub_model(TINY_BERT), *flags)
    before, after = (printed(capsys, "evaluate", model, "--data", held_out) for model in (TINY_BERT, tmp_path))
    assert after["eval_mlm_loss"] < before["eval_mlm_loss"] - 0.2
