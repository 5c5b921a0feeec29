import re
import sys

import pytest

from docs.generate_flags import SETTINGS, page
from pretrain.cli import COMMANDS
from pretrain.commands.compare import CompareSettings
from pretrain.commands.finetune import FinetuneSettings
from pretrain.config import hints
from pretrain.config.phases import phases_of, updated
from pretrain.config.settings import Settings, flag
from pretrain.errors import UserError
from pretrain.plan.resolve import defaults
from tests.helpers import BIN, ROOT, cli, finish, request, start, weights

CONFIG = "learning-rate: 1e-4\nmax_steps: 010\ndata: café.txt\nzero: yes\nprecision: bf16\n"


def settings(line, *more):
    """What was given, over the defaults."""
    return phases_of(updated(defaults(), request(*line.split(), *more).values()))[0]


def test_flags_take_hyphens_or_underscores_and_values_stay_as_typed():
    given = settings("--max_steps=7 --data a_b --data c d --fp32 --no-allreduce_post_accumulation --output_dir=x_y")
    assert (given.max_steps, given.data, given.precision) == (7, ("a_b", "c", "d"), "fp32")
    assert not given.allreduce_post_accumulation and given.output_dir.name == "x_y"


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode(),
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", "\r\n\r\n").replace("zero", "Zero").encode(),
    ],
)
def test_flags_override_a_config_file(tmp_path, content):
    (tmp_path / "c.yaml").write_bytes(content)
    given = settings("--config", tmp_path / "c.yaml")
    assert (given.learning_rate, given.max_steps, given.data, given.zero) == (1e-4, 10, ("café.txt",), True)
    given = settings("--epochs 2 --no-zero --fp16 --config", tmp_path / "c.yaml")
    assert (given.max_steps, given.epochs, given.zero, given.precision) == (None, 2, False, "fp16")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--learning-rat 1", "unknown flag --learning-rat; did you mean --learning-rate"),
        ("evalute x", "unknown argument evalute; did you mean evaluate"),
        ("--max-steps", "--max-steps: expected one argument"),
        ("--max-steps ten", "--max-steps ten: should be a valid integer"),
        ("--learning-rate nan", "--learning-rate nan: should be a finite number"),
        ("--precision int4", "--precision int4: should be 'fp16', 'bf16', 'fp32' or 'fp8'"),
        ("--max-steps 1 --epochs 1", "give --max-steps or --epochs, not both"),
        ("--config nowhere", "--config nowhere is neither a file nor a recipe"),
    ],
)
def test_a_bad_flag_is_named(line, message):
    with pytest.raises(UserError, match=message):
        settings(line)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no settings"),
        (b"seed: 1\nseed: 2", "line 2: seed is set twice"),
        (b"seed: 1\n\tzero: true", "line 2"),
        (b"update:\n  seed: 1", "settings are flat"),
        (b"sead: 1", "unknown setting sead; did you mean seed"),
        (b"seed: -1", "seed -1: should be greater"),
        (b"data: caf\xe9", "unacceptable character"),
        (b"format_version: 4", "newer release"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(UserError, match=f"c.yaml.*{message}"):
        settings("--config", tmp_path / "c.yaml")


def test_help_lists_every_flag(capsys):
    assert cli("--help-all") == 0
    text = capsys.readouterr().out
    assert {name for name in Settings.model_fields if flag(name) not in text} == {
        "phases",
        "earlier_lengths",
        "interleave_sources",
        "new_sample_order",
        "leave_out_splits",
        "leave_out_markup",
        "leave_out_passages",
        "whole_special_tokens",
        "rational_muon",
    }
    assert all(field.description for field in Settings.model_fields.values())


def test_help_begins_with_the_commands_and_each_has_its_own(capsys):
    cli("--help")
    text = capsys.readouterr().out
    assert re.findall(r"^  (\w+) ", text.partition("--config")[0], re.MULTILINE) == list(COMMANDS)
    for command in COMMANDS:
        assert cli(command, "-h") == 0
        own = capsys.readouterr().out
        assert own == text if command == "train" else own.startswith(f"usage: pretrain {command} ")


@pytest.mark.parametrize("command", [command for command in COMMANDS if command != "report"])
def test_help_is_short_and_points_to_the_rest(command, capsys):
    shown = {}
    for word in ("--help", "--help-all"):
        cli(command, word)
        shown[word] = set(re.findall(r"^  (--[\w-]+)", text := capsys.readouterr().out, re.MULTILINE))
        assert ("--help-all" in text) == (word == "--help")
    required = {flag(name) for name, field in SETTINGS[command].model_fields.items() if field.is_required()}
    assert required & shown["--help-all"] <= shown["--help"] < shown["--help-all"] and len(shown["--help"]) <= 13


def test_help_and_bad_flags_do_not_wait_for_torch():
    code = f"""
import contextlib, sys
from pretrain import UserError
from pretrain.cli import dispatch
from pretrain.parallel import Group
for command in {list(COMMANDS)}:
    dispatch([command, "--help"], Group())
    with contextlib.suppress(UserError):
        dispatch([command, "--no-such-flag"], Group())
sys.exit("torch" in sys.modules)
"""
    finish(start([sys.executable, "-c", code]))


def test_the_reference_of_flags_is_current():
    assert SETTINGS.keys() == COMMANDS.keys()
    assert (ROOT / "docs/flags.md").read_text() == page(), "run python -m docs.generate_flags"


def test_the_executable_trains_with_or_without_the_word(small, tmp_path):
    flags = [*small, "--max-steps", 2, "--output-dir"]
    cli(*flags, tmp_path / "bare")
    finish(start([BIN / "pretrain", "train", *flags, tmp_path / "named"], {"PYTHONPATH": str(ROOT)}))
    assert weights(tmp_path / "named") == weights(tmp_path / "bare")


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("--lr 1e-4", "did you mean --learning-rate?"),
        ("-lr -1", "did you mean --learning-rate?"),
        ("check --batch-size=8", "did you mean --global-batch-size?"),
        ("--line_by_line", "did you mean --document-break line?"),
        ("--resume_from_checkpoint x", "leave it out: a run resumes when its command is given again"),
        ("--no-such-flag", "see --help"),
        ("--no-compil", "did you mean --no-compile?"),
        ("--checkpoint 5", "did you mean --checkpoint-every?"),
        ("--phases x", "see --help"),
        ("finetune m --train_file x", "did you mean --train?"),
        ("finetune m --max-steps 5", "did you mean --epochs?"),
        ("finetune --model_name_or_path m", "did you mean MODEL without a flag?"),
        ("evaluate --model m", "did you mean MODEL without a flag?"),
        ("evaluate m --lr 1", "see --help"),
    ],
)
def test_a_flag_from_elsewhere_gets_its_hint(line, hint):
    with pytest.raises(UserError, match=f"^unknown flag [^ ]+; {re.escape(hint)}$"):
        cli(*line.split())


def test_a_command_for_run_mlm_is_put_right_at_once():
    line = "--model_name_or_path m --train_file a --validation_file b --per_device_train_batch_size 8 --do_train"
    with pytest.raises(UserError) as refusal:
        cli(*line.split(), "--mlm_probability", 0.3, "--num_train_epochs", 1, "--output_dir", "out")
    ours = ["--init-from", "--data", "--eval-data", "--global-batch-size", "--mask-rate", "--epochs"]
    assert re.findall(r"\(use ([\w-]+)", str(refusal.value)) == ours and "--do-train (leave it out" in str(
        refusal.value
    )


def test_every_hint_names_a_setting():
    known = {*Settings.model_fields, *FinetuneSettings.model_fields, *CompareSettings.model_fields}
    assert {option.split()[0] for options in hints._OURS.values() for option in options} <= known
