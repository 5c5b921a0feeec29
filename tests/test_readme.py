"""The README's commands as they are written, but with fewer steps, and the example in docs/python.md."""

import json
import re
import shlex

import pytest

from pretrain.cli import COMMANDS
from tests.cluster.conftest import _daemons, nodes, slurm  # noqa: F401
from tests.helpers import BIN, ROOT, cli, finish, hub_model, launch, metrics, start
from tests.published import TEXT

README = (ROOT / "README.md").read_text()
FEWER = ["--max-steps", "3", "--global-batch-size", "8", "--eval-samples", "8", "--device", "cpu"]


def commands(heading):
    """The words of each command in a section's bash blocks."""
    section = README.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    script = "".join(re.findall(r"```bash\n(.*?)```", section, re.DOTALL)).replace("\\\n", "")
    assert script, f"the README has no commands under {heading}"
    return [shlex.split(line) for line in script.splitlines()]


@pytest.fixture
def run(capsys):
    """Runs one of the commands in this process, and returns what it prints."""

    def run(words):
        program, *words = words[2:] if words[:2] == ["python", "-m"] else words
        assert program == "pretrain"
        trains = not set(words[:1]) & (set(COMMANDS) - {"check", "train"})
        capsys.readouterr()
        assert cli(*words, *FEWER * trains, *["--learning-rate", "1e-3"] * (words[:1] == ["compare"])) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture(autouse=True)
def _users_folder(tmp_path, monkeypatch):
    """The files that the README takes its reader to have."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-text").mkdir()
    (tmp_path / "my-text" / "a.txt").write_text(TEXT)
    for name in ("train", "test"):
        (tmp_path / f"{name}.tsv").write_text("sentence\tlabel\n" + "a fine film\t1\na dull film\t0\n" * 8)


@pytest.mark.parametrize("ranks", [1, pytest.param(8, marks=pytest.mark.long)])
def test_the_demo_and_a_look_at_it(ranks, run, tmp_path):
    demo = commands("Install, run and test")[-1]
    assert demo[:3] == ["mpirun", "-np", "8"]
    output = run(demo[3:]) if ranks == 1 else finish(start([*demo, *FEWER]))
    assert "filled in as" in output
    report, tensorboard = commands("Look at the run")
    assert "finished at step 3" in run(report) and (tmp_path / "pretrain-run" / "report.png").exists()
    assert "train/loss" in finish(start([BIN / tensorboard[0], *tensorboard[1:], "--inspect"]))


def test_own_text(run, tmp_path):
    lines = commands("Pretrain on your own text")
    hub_model(lines[2][2])
    check, train, compare, export = map(run, lines)
    assert json.loads(compare)["models"][1]["verdict"] in ("better", "worse", "unclear")
    assert "\nReady " in check and "The model is in" in train and "Loaded again in transformers" in export
    assert "3 of 3 planned steps" in (tmp_path / "my-bert" / "README.md").read_text()


def test_adaptation(run, tmp_path):
    lines = commands("Adapt a published model")
    hub_model(lines[0][lines[0].index("--init-from") + 1])
    train, compare, finetune = map(run, lines)
    assert re.findall(r"^  (\S+) +[\d.]+ -> [\d.]+", train, re.MULTILINE) == ["held-out"]
    assert json.loads(compare)["models"][1]["verdict"] in ("better", "worse", "unclear")
    assert json.loads(finetune)["classes"] == ["0", "1"] and (tmp_path / "my-classifier" / "config.json").exists()


@pytest.mark.long
def test_slurm(slurm, tmp_path):  # noqa: F811
    prepare, train = commands("Run on Slurm")
    assert prepare[0] == train[0] == "slurm/submit"
    env = {"PRETRAIN_PYTHON": BIN / "python", "PRETRAIN_CACHE_DIR": ""}
    slurm.submit(*prepare[1:], cwd=tmp_path, **env)
    assert (tmp_path / "corpus" / "manifest.json").exists(), "the first command must wait for its job"
    assert "2 x CPU" in slurm.submit(*train[1:], *FEWER, "--model", "tiny", cwd=tmp_path, **env).finish()
    assert metrics(tmp_path / "runs" / "base", "step") == [1, 2, 3]


def test_the_make_targets_exist():
    named = set(re.findall(r"`make ([\w-]+)`", README))
    assert named and named <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def test_every_page_of_the_docs_is_listed():
    pages = {f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md")}
    assert pages <= set(re.findall(r"^\| \[.+?\]\((.+?)\)", README, re.MULTILINE))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_the_python_example_learns(ranks, capsys):
    example = re.search(r"```python\n(import torch.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1]
    output = launch("-c", example, ranks=ranks) if ranks > 1 else exec(example, {}) or capsys.readouterr().out
    assert float(output) < 0.01  # an untrained model scores about 8
