"""Minimal pairs: `evaluate --pairs`, and the same scoring of a live model."""

import gzip
import json
import math
import subprocess

import pytest
import torch
import transformers

from pretrain.config.saved_model import SavedModelSettings
from pretrain.errors import UserError
from pretrain.model import choose_ops
from pretrain.model.io import pretrained
from pretrain.parallel import Group
from pretrain.tasks.minimal_pairs import pair_accuracy
from pretrain.tasks.read.minimal_pairs import read_minimal_pairs
from tests.helpers import DEVICES, cli, launch
from tests.published import TEXT, printed, publish
from tests.tasks.models import EVERY_FAMILY, published

WORDS = [word for word in TEXT.lower().split() if word.isalpha()]
PAIRS = [(" ".join(WORDS[n : n + 2 + n % 4]), " ".join(WORDS[n : n + 2 + n % 4][::-1])) for n in range(0, 70, 5)]


def write(folder):
    """As BLiMP's files, and as a table."""
    folder.mkdir()
    rows = (json.dumps({"sentence_good": good, "sentence_bad": bad, "UID": "x"}) for good, bad in PAIRS[:9])
    (folder / "first.jsonl.gz").write_bytes(gzip.compress("\n".join(rows).encode()))
    (folder / "second.csv").write_text(
        "Sentence bad;Sentence good\n" + "".join(f"{bad};{good}\n" for good, bad in PAIRS[9:])
    )
    return folder


@torch.no_grad()
def stock_likelihood(model, tokenizer, sentence):
    """And the number of tokens."""
    ids = torch.tensor(tokenizer(sentence)["input_ids"])
    places = torch.arange(1, len(ids) - 1)
    copies = ids.repeat(len(places), 1)
    copies[places - 1, places] = tokenizer.mask_token_id
    return model(copies).logits[places - 1, places].log_softmax(1)[places - 1, ids[places]].sum().item(), len(places)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_pairs_are_scored_as_by_a_stock_loop(family, tmp_path, capsys):
    folder = published(tmp_path / "model", family)
    result = printed(capsys, "evaluate", folder, "--pairs", write(tmp_path / "pairs"))
    stock = [kind.from_pretrained(folder) for kind in (transformers.AutoModelForMaskedLM, transformers.AutoTokenizer)]
    good, bad = ([stock_likelihood(*stock, pair[side]) for pair in PAIRS] for side in (0, 1))
    right = [first[0] > second[0] for first, second in zip(good, bad, strict=True)]
    assert result["pairs"] == 14 and result["pair_accuracy"] == pytest.approx(sum(right) / 14, abs=1e-6)
    assert result["pair_accuracy_by_file"] == pytest.approx(
        {"first": sum(right[:9]) / 9, "second": sum(right[9:]) / 5}, abs=1e-6
    )
    words = sum(len(sentence.split()) for sentence, _ in PAIRS)
    for name, side in (("good", good), ("bad", bad)):
        total, tokens = map(sum, zip(*side, strict=True))
        assert result["pseudo_perplexity"][name] == pytest.approx(math.exp(-total / tokens), rel=1e-4)
        assert result["pseudo_perplexity_per_word"][name] == pytest.approx(math.exp(-total / words), rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_in_training_is_scored_without_dropout_and_left_as_it_was(device, tmp_path, capsys):
    folder, group = str(publish(tmp_path / "model")), Group()
    expected = printed(capsys, "evaluate", folder, "--pairs", write(tmp_path / "pairs"))["pseudo_perplexity"]
    config = pretrained.open_config(folder, group)
    model = pretrained.open_model(config, folder, group)[0].to(device).train()
    tokenizer = pretrained.open_tokenizer(config, folder, SavedModelSettings(), group)[1]
    ops, state = choose_ops(config, torch.device(device), torch.float16), torch.get_rng_state()
    scores = pair_accuracy(read_minimal_pairs([str(tmp_path / "pairs")]), model, ops, tokenizer, group)
    assert scores.token_perplexities == pytest.approx(tuple(expected.values()), rel=0.01)
    assert model.training and torch.equal(state, torch.get_rng_state())


def test_ties_count_as_wrong_and_a_long_sentence_is_scored_whole(tmp_path, capsys, caplog):
    long = " ".join(WORDS[:200])
    (tmp_path / "a.tsv").write_text(f"good\tbad\nThe name\tthe NAME\n{long}\t{long} {long}\n")
    result = printed(capsys, "evaluate", publish(tmp_path / "model"), "--pairs", tmp_path / "a.tsv")
    assert (result["pair_accuracy"], result["pair_ties"]) == (0.5, 1) and "1 of the pairs tie" in caplog.text


def test_a_sample_is_spread_over_the_files(tmp_path):
    pairs = read_minimal_pairs([str(write(tmp_path / "pairs"))], limit=7)
    assert list(zip(pairs.good, pairs.bad, strict=True)) == PAIRS[::2] and pairs.file_of.tolist() == [0] * 5 + [1] * 2


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("a\tb\n1\t2\n", [], "has the columns 'a', 'b': minimal pairs need sentence_good and sentence_bad"),
        ("good\tbad\na\tb\nc\t\n", [], "row 2: the pair has only one sentence, 'c'"),
        ("good\tbad\n", [], "has no pairs"),
        ("good\tbad\na\tb\n", ["--mask-rate", 0.3], "--mask-rate is for --data"),
    ],
)
def test_what_is_unclear_is_refused_before_the_model_is_read(text, flags, message, tmp_path):
    (tmp_path / "a.tsv").write_text(text)
    with pytest.raises(UserError, match=message):
        cli("evaluate", tmp_path, "--pairs", tmp_path / "a.tsv", *flags)


@pytest.mark.long
def test_ranks_only_split_the_work(tmp_path, capsys):
    flags = ["evaluate", publish(tmp_path / "model"), "--pairs", write(tmp_path / "pairs"), "--device", "cpu"]
    (tmp_path / "pairs" / "long.tsv").write_text(f"good\tbad\n{' '.join(WORDS[:90])}\t{' '.join(WORDS[90:180])}\n")
    assert json.loads(launch("-m", "pretrain", *flags, ranks=3, stderr=subprocess.DEVNULL)) == printed(capsys, *flags)
