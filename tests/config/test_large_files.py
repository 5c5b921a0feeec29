"""A --config file that is too large, as written or once its aliases are written out, is refused unread."""

import pytest

from pretrain.config.yaml_files import read_config, write_config
from pretrain.errors import UserError
from tests.helpers import cli

NAMES = ", ".join(f"file{number}" for number in range(5000))
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
FILES = {
    "many settings": ("".join(f"name{number}: {number}\n" for number in range(250_000)), "is over 1 MB"),
    "a long list": ("data:\n" + "- a\n" * 1_000_000, "is over 1 MB"),
    "a list in every phase": (f"phases: [&p {{max_steps: 1, data: [{NAMES}]}}{', *p' * 999}]", "aliases written out"),
    "a long text many times": (f"data: [&a {'x' * 4000}{', *a' * 50_000}]", "aliases written out"),
    "a long number": (f"seed: 1\nmax_tokens: {'9' * 1_000_000}", "line 2: a value has over 4,096 characters"),
    "lists of lists": (LAUGHS, "aliases written out"),
    "a list in itself": ("data: &a [*a]", "aliases written out"),
    "deep lists": ("data:\n" + "- " * 200_000 + "a", "nested too deeply"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("command", [[], ["prepare"], ["finetune", "model"]], ids=["train", "prepare", "finetune"])
def test_a_huge_file_is_refused(name, command, tmp_path):
    text, message = FILES[name]
    (tmp_path / "huge.yaml").write_text(text)
    with pytest.raises(UserError, match=message) as refusal:
        cli(*command, "--config", tmp_path / "huge.yaml", "--output-dir", tmp_path / "out")
    assert "huge.yaml" in str(refusal.value) and not (tmp_path / "out").exists()


def test_too_many_phases_are_not_quoted(tmp_path):
    (path := tmp_path / "own.yaml").write_text("phases:\n" + "- {max_steps: 1}\n" * 1001)
    with pytest.raises(UserError, match=r"own\.yaml: phases: .* at most 1000"):
        cli("--config", path)


def test_an_indent_by_tabs_is_named(tmp_path):
    (path := tmp_path / "own.yaml").write_text("data:\n\t- a\n")
    with pytest.raises(UserError, match=r"line 2: .* a tab"):
        read_config(str(path))


def test_aliases_of_a_usual_size_are_read(tmp_path):
    (path := tmp_path / "own.yaml").write_text("data: &d [a, b]\nphases: [{max_steps: 1, data: *d}]\n")
    assert read_config(str(path)) == {"data": ["a", "b"], "phases": [{"max_steps": "1", "data": ["a", "b"]}]}


def test_a_run_on_very_many_files_can_read_its_own_settings(tmp_path):
    names = [f"/{'folder/' * 40}{number}.txt" for number in range(4000)]
    write_config(path := tmp_path / "config.yaml", {"data": names})
    assert path.stat().st_size > 1 << 20 and read_config(str(path))["data"] == names
