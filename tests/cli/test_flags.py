import pytest

from pretrain.cli.flags import parse
from pretrain.config.settings import Settings, flag
from pretrain.errors import UserError
from tests.helpers import cli

CONFIG = "learning-rate: 1e-4\nmax_steps: 010\ndata: café.txt\nzero: yes\nprecision: bf16\n"


def settings(line, *more):
    return parse(Settings, [*line.split(), *map(str, more)])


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
        ("--precision fp8", "--precision fp8: should be 'fp16', 'bf16' or 'fp32'"),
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
        (b"format_version: 2", "newer release"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(UserError, match=f"c.yaml.*{message}"):
        settings("--config", tmp_path / "c.yaml")


def test_help_lists_every_flag(capsys):
    assert cli("--help") == 0
    text = capsys.readouterr().out
    assert all(flag(name) in text and field.description for name, field in Settings.model_fields.items())
