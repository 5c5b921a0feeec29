"""Read back with TensorBoard's own reader, server and page."""

import html
import json
import os
import re
import shutil
import subprocess
import urllib.request
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from pretrain.run.observers import dashboard
from pretrain.run.observers.filled_masks import filled_masks
from tests.helpers import BIN, cli, job_of, metrics, start

CURVE = (255, 112, 67)  # TensorBoard's colour for the first run


@pytest.fixture(scope="module")
def run(small, tmp_path_factory):
    """Stuck, resumed, and then rolled back."""
    run = tmp_path_factory.mktemp("dashboard") / "run"
    flags = [*small, "--max-steps", 40, "--eval-every", 10, "--learning-rate", 1e-6, "--keep-every", 15]
    flags += ["--objective", "mlm+nsp"]
    for more in (["--stop-at-step", 12], ["--stop-at-step", 33], ["--resume-from", 15]):
        cli(*flags, *more, "--output-dir", run)
    return run


@pytest.fixture(scope="module")
def events(run):
    """By tag, the steps and tensors."""
    found = defaultdict(list)
    for path in sorted((run / "tensorboard").iterdir()):
        for event in EventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found[value.tag].append((event.step, value.tensor))
    return dict(found)


def steps(values):
    return [step for step, _ in values]


def test_every_tag_has_one_value_a_step(run, events):
    assert all(steps(values) == sorted(set(steps(values))) for values in events.values())
    for name in ("loss", "loss_scale"):
        assert [tensor.float_val[0] for _, tensor in events[f"train/{name}"]] == pytest.approx(metrics(run, name))
    assert steps(events["eval/filled_masks"]) == [10, 20, 30, 40]
    assert steps(events["settings"]) == [0, 12, 15]


def test_a_warning_that_was_rolled_back_is_given_again(events):
    ((step, tensor),) = events["health/stuck"]
    assert step == 20 and "raise --learning-rate" in html.unescape(tensor.string_val[0].decode())
    assert [tensor.float_val[0] for _, tensor in events["health/problems"]] == [0] * 19 + [1] * 21


def test_the_parts_of_a_steps_time_add_up(events):
    whole, *parts = (
        np.array([tensor.float_val[0] for _, tensor in events[f"train/{name}seconds"]])
        for name in ("", "compute_", "exchange_", "data_")
    )
    assert sum(parts) == pytest.approx(whole, rel=1e-3)


def test_every_line_of_the_layout_has_data(events):
    ((_, tensor),) = events["custom_scalars__config__"]
    charts = [chart for category in Layout.FromString(tensor.string_val[0]).category for chart in category.chart]
    patterns = [pattern for chart in charts for pattern in chart.multiline.tag]
    assert len(patterns) > 10
    assert [sum(bool(re.search(pattern, tag)) for tag in events) for pattern in patterns] == [1] * len(patterns)


MARKUP = [
    "<img src=x>",
    "![a](b.png)",
    "[a](b)",
    "**",
    "_",
    "`",
    "|",
    "\n",
    "# ",
    "&amp;",
    "1. ",
    "\\",
    "---",
    "é",
    "a",
]


@given(st.lists(st.sampled_from(MARKUP), min_size=1).map("".join).map(str.strip).filter(bool))
def test_users_text_stays_text(text):
    def page(summary):
        return markdown_to_safe_html(summary.value[0].tensor.string_val[0])

    (paragraph,) = re.findall(r"^<p>([^<]*)</p>$", page(dashboard.paragraphs("tag", [text])))
    assert html.unescape(paragraph) == text
    cells = re.findall(r"<td>([^<]*)</td>", page(dashboard.table("tag", {"name": text})))
    assert list(map(html.unescape, cells)) == ["name", text]


def test_examples_are_held_out_text_with_the_models_guesses(small):
    job = job_of(*small)
    tokenizer, held_out = job.data.tokenizer, job.data.eval_sets["held-out"]
    job.model.decoder[1].data[tokenizer.encode(["the"])[0]] = 100
    samples = []
    for batch in held_out.batches(0, 1, 1):
        batch.input_ids[batch.targets] = batch.labels
        samples.append(tokenizer.decode(batch.input_ids))
    lines = filled_masks(job.objective, job.data)
    assert len(lines) == 3
    for line in lines:
        truth, masks = re.subn(r"\[(?:the ≠ (.+?)|(the))\]", r"\1\2", line)
        assert masks and any(truth in sample for sample in samples) and not re.search(r"##|\[(CLS|SEP)", line)


@pytest.fixture(scope="module")
def server(run):
    flags = ["--host", "127.0.0.1", "--port", 0, "--load_fast", "false", "--reload_interval", 0]
    with start([BIN / "tensorboard", "--logdir", run / "tensorboard", *flags]) as process:
        try:
            yield next(found[0] for line in process.stdout if (found := re.search(r"http://127\.0\.0\.1:\d+/", line)))
        finally:
            process.terminate()


def test_the_server_lists_the_hyperparameters_with_the_result(server, run):
    query = {"experimentName": "", "allowedStatuses": ["STATUS_UNKNOWN"], "startIndex": 0, "sliceSize": 9}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    address = f"{server}data/plugin/hparams/session_groups"
    request = urllib.request.Request(address, json.dumps(query).encode(), {"Content-Type": "text/plain"})
    with opener.open(request) as answer:
        (group,) = json.load(answer)["sessionGroups"]
    assert group["hparams"]["learning_rate"] == 1e-6 and group["hparams"]["optimizer"] == "muon"
    results = {each["name"]["tag"]: each["value"] for each in group["metricValues"]}
    assert results["eval/mlm_loss"] == pytest.approx(metrics(run)[-1]["eval_mlm_loss"])


def runs(flags):
    """The stretches of true values that are as long as a chart is wide or high."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return [slice(start, stop) for start, stop in edges if stop - start > 100]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_draws_a_curve_in_every_chart(server, tmp_path):
    import matplotlib.image

    quiet = ["--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update"]
    command = ["chromium", "--headless", "--disable-gpu", "--disable-sync", *quiet, f"--user-data-dir={tmp_path}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    command += ["--window-size=2000,1500", "--virtual-time-budget=20000", f"--screenshot={tmp_path / 'page.png'}"]
    subprocess.run([*command, f"{server}#custom_scalars"], check=True, capture_output=True, timeout=300)
    page = matplotlib.image.imread(tmp_path / "page.png")[80:, 380:, :3] * 255  # without the title and the side bar
    curve, ink = (np.abs(page - CURVE) < 8).all(-1), (page < 235).any(-1)
    charts = [curve[rows, columns] for columns in runs(curve.any(0)) for rows in runs(ink[:, columns].any(1))]
    # A slow step leaves its chart, so a curve of times may have gaps.
    assert len(charts) == 12 and all(chart.any(0).sum() > 100 for chart in charts)
