"""The docs' commands as they are written, but with fewer steps; their Python example, links and flags."""

import json
import re
import shlex

import pytest

from pretrain.cli import COMMANDS
from tests.cluster.conftest import _daemons, nodes, slurm  # noqa: F401
from tests.helpers import BIN, ROOT, cli, finish, hub_model, launch, metrics, start
from tests.published import TEXT

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "data" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Of Slurm, Open MPI and launch/two-phases.sh, and the placeholder for any option of sbatch.
LAUNCHER_FLAGS = {
    *("--batch", "--export", "--gpu-bind", "--kill-on-bad-exit", "--mem", "--mpi", "--nodes", "--signal", "--wait"),
    *("--name", "--bind-to", "--phase1", "--phase2"),
}
FEWER = ["--max-steps", "3", "--global-batch-size", "8", "--eval-samples", "8", "--device", "cpu"]


def commands(heading, page="README.md"):
    """The words of each command in a section's bash blocks."""
    section = (ROOT / page).read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    script = "".join(re.findall(r"```bash\n(.*?)```", section, re.DOTALL)).replace("\\\n", "")
    assert script, f"{page} has no commands under {heading}"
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
    """The files that the docs take their reader to have."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-text").mkdir()
    (tmp_path / "my-text" / "a.txt").write_text(TEXT)
    for name in ("train", "test"):
        (tmp_path / f"{name}.tsv").write_text("sentence\tlabel\n" + "a fine film\t1\na dull film\t0\n" * 8)


@pytest.mark.parametrize("ranks", [1, pytest.param(8, marks=pytest.mark.long)])
def test_the_demo(ranks, run, tmp_path):
    demo = commands("Install, run and test")[-1]
    assert demo[:3] == ["mpirun", "-np", "8"]
    output = run(demo[3:]) if ranks == 1 else finish(start([*demo, *FEWER]))
    assert "filled in as" in output and (tmp_path / "pretrain-run" / "model").exists()


def test_the_tutorial(run, tmp_path):
    check, train = map(run, commands("Train", "docs/tutorial.md"))
    assert "\nReady " in check and "The model is in" in train
    report, tensorboard = commands("Look at the run", "docs/tutorial.md")
    assert "finished at step 3" in run(report) and (tmp_path / "runs" / "mini" / "report.png").exists()
    assert "train/loss" in finish(start([BIN / tensorboard[0], *tensorboard[1:], "--inspect"]))
    lines = commands("Test and export the model", "docs/tutorial.md")
    hub_model(lines[0][2])
    compare, export = map(run, lines)
    assert json.loads(compare)["models"][1]["verdict"] in ("better", "worse", "unclear")
    assert "Loaded again in transformers" in export
    assert "3 of 3 planned steps" in (tmp_path / "my-bert" / "README.md").read_text()


def test_from_text_and_labels_to_predictions(run, tmp_path):
    pytest.importorskip("onnxruntime")
    lines = commands("From text and labels to predictions")
    hub_model(lines[0][lines[0].index("--init-from") + 1])
    films = (f"film {number} is {['dull', 'fine'][number % 2]},{number % 2}\n" for number in range(60))
    (tmp_path / "labels.csv").write_text("text,label\n" + "".join(films))
    (tmp_path / "new.csv").write_text("id,text\n7,a fine film\n")
    train, finetune, _, compare, export = map(run, lines)
    assert re.findall(r"^  (\S+) +[\d.]+ -> [\d.]+", train, re.MULTILINE) == ["held-out"]
    assert json.loads(finetune)["classes"] == ["0", "1"] and "In int8" in export
    assert re.fullmatch(r"id,text,label,score\n7,a fine film,[01],[\d.]+\n", (tmp_path / "labelled.csv").read_text())
    assert json.loads(compare)["models"][1]["verdict"] in ("better", "worse", "unclear")


@pytest.mark.long
def test_slurm(slurm, tmp_path):  # noqa: F811
    prepare, train = commands("Slurm", "docs/clusters.md")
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


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_pages_that_the_code_names_exist():
    sources = [path for name in ("pretrain", "benchmarks", "launch", "slurm") for path in (ROOT / name).rglob("*")]
    text = "".join(path.read_text() for path in sources if path.suffix in (".py", ".yaml", ".sh", ".sbatch"))
    named = set(re.findall(r"docs/[\w-]+\.md", text))
    assert named and not [name for name in named if not (ROOT / name).exists()]


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9]*(?:-[a-z0-9]+)*(?![\w-])", text))


def test_the_flags_that_the_docs_name_exist(capsys):
    for command in COMMANDS:
        assert cli(command, "--help-all") == 0
    ours = flags_in(capsys.readouterr().out) | {"--help", "--help-all"}
    also_known = {
        "CHANGELOG.md": {"--conventions"},  # an upgrade step names what was removed
        "tutorial.md": {"--logdir"},
        "development.md": {"--strict"},
        "clusters.md": LAUNCHER_FLAGS,
        "measurements.md": flags_in("".join(path.read_text() for path in (ROOT / "benchmarks").rglob("*.py"))),
    }
    unknown = {page: flags_in(page.read_text()) - ours - also_known.get(page.name, set()) for page in PAGES}
    assert not {page: flags for page, flags in unknown.items() if flags}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_the_python_example_learns(ranks, capsys):
    example = re.search(r"```python\n(import torch.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1]
    output = launch("-c", example, ranks=ranks) if ranks > 1 else exec(example, {}) or capsys.readouterr().out
    assert float(output) < 0.01  # an untrained model scores about 8
