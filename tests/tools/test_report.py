import json
import re
import shutil
from pydoc_data.topics import topics

import matplotlib.image
import pytest
from matplotlib.figure import Figure

from pretrain.errors import UserError
from tests.helpers import ROOT, cli, launch, metrics


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    run = tmp_path_factory.mktemp("report") / "run"
    cli(*small, "--config=classic", "--max-steps", 40, "--eval-every", 20, "--output-dir", run)
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / r"a $\run$")


@pytest.fixture
def report(capsys):
    def report(*arguments):
        capsys.readouterr()
        assert cli("report", *arguments) == 0
        return capsys.readouterr().out

    return report


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_figures_are_the_runs_and_there_is_a_plot(run, report):
    text, last = report(run), metrics(run)[-1]
    assert "finished at step 40 of 40" in text and "little was learned" in text
    assert f"loss {last['eval_mlm_loss']:.3f} at step 40 (word frequencies alone: {last['unigram_loss']:.3f})" in text
    assert f"over {sum(metrics(run, 'tokens')):,} tokens" in text
    assert matplotlib.image.imread(run / "report.png").std() > 0.05


def test_it_does_not_wait_for_torch(run):
    code = "import sys; from pretrain.cli import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    assert "Verdict" in launch("-c", code, "report", run)


@pytest.mark.parametrize(("rows", "extra"), [(0, 0), (0, 9), (1, 0), (25, 130)])
def test_a_live_run_may_be_anywhere_in_a_line(run, report, rows, extra):
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(b"".join(lines[:rows]) + lines[rows][:extra])
    edit(run / "status.json", state="running")
    (run / "lock").touch()
    text = report(run)
    assert f"running at step {rows} of 40" in text and (f"{40 - rows} steps, about" in text) == bool(rows)


def test_a_run_that_says_it_is_running_but_holds_no_lock_was_killed(run, report):
    edit(run / "status.json", state="running")
    assert "killed without notice" in report(run)


def test_a_failed_run_is_not_called_healthy(run, report):
    edit(run / "status.json", state="failed", reason="the disk is full")
    text = report(run)
    assert "the disk is full" in text and "Verdict: the run failed" in text


def test_rows_saved_by_an_editor_read_the_same(run, report):
    clean = report(run)
    (run / "metrics.jsonl").write_bytes(
        b"\xef\xbb\xbf" + (run / "metrics.jsonl").read_bytes().replace(b"\n", b"\r\n\r\n")
    )
    assert report(run) == clean


@pytest.mark.parametrize("line", ["{", "[1]", '{"step": 3}', '{"step": 3, "mlm_loss": "low"}'])
def test_a_broken_row_is_named(run, line):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    (run / "metrics.jsonl").write_text("\n".join([*lines[:2], line, *lines[3:]]))
    with pytest.raises(UserError, match=r"metrics\.jsonl, line 3"):
        cli("report", run)


def test_bad_arguments_and_newer_runs_are_refused(run, tmp_path):
    with pytest.raises(UserError, match="not a run's folder"):
        cli("report", tmp_path)
    with pytest.raises(UserError, match=r"name a \.png"):
        cli("report", run, "--plot", run / "metrics.jsonl")
    with pytest.raises(UserError, match="another place with --plot"):
        cli("report", run, "--plot", tmp_path / "none" / "plot.svg")
    edit(run / "health.json", version=3)
    with pytest.raises(UserError, match="newer release"):
        cli("report", run)


def test_an_adapted_model_shows_what_it_learned_and_forgot_even_after_a_resume(finished, tmp_path, capsys, report):
    texts = {"train": "zz qq xx jj. " * 600, "alike": "qq xx jj zz. " * 60, "general": topics["types"][:5000]}
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
    run, data = tmp_path / "adapted", [tmp_path / f"{name}.txt" for name in texts]
    flags = ["--init-from", finished, "--data", data[0], "--eval-data", *data[1:], "--output-dir", run]
    flags += ["--max-steps", 30, "--max-seq-length", 32, "--global-batch-size", 4, "--learning-rate", 0.005]
    cli(*flags, "--stop-at-step", 10)
    cli(*flags)
    before, after = json.loads((run / "status.json").read_text())["eval_before"], metrics(run)[-1]
    for text in (capsys.readouterr().out, report(run)):
        for name, suffix, word in (("alike", "", "learned"), ("general", "/general", "forgotten")):
            column = f"eval_mlm_loss{suffix}"
            assert re.search(rf"{name} +{before[column]:.3f} -> {after[column]:.3f} .*{word}", text)


@pytest.fixture
def figures(monkeypatch):
    """Those that are saved."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (saved.append(self), save(self, *a, **k)))
    return saved


def test_several_runs_are_overlaid_by_tokens(run, small, tmp_path, monkeypatch, report, figures):
    monkeypatch.chdir(tmp_path)
    flags = ["--config=classic", "--max-steps", 40, "--eval-every", 3, "--global-batch-size", 4, "--stop-at-step", 7]
    cli(*small, *flags, "--output-dir", "_b")
    text, folders = report(run.name, "_b"), [run, tmp_path / "_b"]
    assert re.search(r"\nglobal_batch_size +10 +4\n", text) and "\nseed" not in text and "comparable" not in text
    assert [each.get_text() for each in figures[0].legends[0].get_texts()] == [run.name, "_b"]
    for folder, line, curve in zip(folders, text.splitlines()[1:], figures[0].axes[0].lines, strict=False):
        points = [[row["total_tokens"], row["eval_mlm_loss"]] for row in metrics(folder) if "eval_mlm_loss" in row]
        assert curve.get_xydata().tolist() == points and line.startswith(folder.name) and f"{points[-1][1]:.3f}" in line
    assert " at 6 " in text and matplotlib.image.imread(run / "overlay.png").std() > 0.05


def test_runs_of_the_first_release_unstarted_ones_and_diverged_ones_can_be_overlaid(run, tmp_path, report, figures):
    empty = shutil.copytree(run, tmp_path / "empty", ignore=shutil.ignore_patterns("metrics.jsonl", "config.yaml"))
    rows = [row | {"mlm_loss": None, "grad_norm": None, "eval_mlm_loss": None} for row in metrics(run)[19:20]]
    (run / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    edit(run / "status.json", eval_before={"eval_mlm_loss": float("nan")})  # as the first release wrote it
    old = ROOT / "tests" / "stored" / "v1" / "run"
    assert "may not be comparable" in report(empty, old, run, "--plot", tmp_path / "all.svg")
    assert figures[0].axes[2].lines[0].get_xdata()[-1] == sum(metrics(old, "tokens"))


def test_a_generators_loss_is_not_passed_off_as_the_models(small, tmp_path, capsys):
    for name in ("mlm", "rtd"):
        cli(*small, "--objective", name, "--max-steps", 2, "--output-dir", tmp_path / name)
    capsys.readouterr()
    cli("report", tmp_path / "mlm", tmp_path / "rtd")
    assert f"The loss and accuracy of {tmp_path / 'rtd'} are those of a generator" in capsys.readouterr().out
