"""How a recipe's model scores on downstream tasks, for a given training budget.

python -m benchmarks.quality biomedical --data-root DATA --recipes adapt default --max-steps 1000 --output-dir OUT

docs/measurements.md says what DATA holds. A model or fine-tune that is already in OUT is not made again.
"""

import argparse
import gzip
import json
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

PUBLISHED = "google/bert_uncased_L-2_H-128_A-2"
RIVAL = "trainer"


@dataclass(frozen=True)
class Suite:
    text: str
    adapts: bool
    scores: tuple[str, ...]


SUITES = {
    "biomedical": Suite("biomedical", True, ("entities", "entities-tenth", "chemprot")),
    "novels": Suite("novels/train", False, ("blimp", "sst-2")),
}


def pretrain(*words: object) -> str:
    command = [sys.executable, "-m", "pretrain", *map(str, words)]
    print(shlex.join(command[2:]), file=sys.stderr)
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def seconds_of(run: Path) -> float:
    return sum(json.loads(line)["seconds"] for line in (run / "metrics.jsonl").read_text().splitlines())


def train(options: argparse.Namespace, suite: Suite) -> dict[str, str]:
    """The models by name, the published one first. The rival comes last, with the first recipe's seconds."""
    folder, text = options.output_dir, options.data_root / suite.text
    if not suite.adapts:
        text, raw = folder / "corpus", text
        if not text.exists():
            pretrain("prepare", "--data", raw, "--vocab-size", options.vocab_size, "--output-dir", text)
    start = ["--init-from", options.published] if suite.adapts else []
    length = ["--max-steps", options.max_steps] if options.max_steps else ["--budget-minutes", options.budget_minutes]
    runs = {recipe: folder / "_".join(recipe.split()).replace("/", "_") for recipe in options.recipes}
    for recipe, run in runs.items():
        name, *flags = shlex.split(recipe)
        if name != RIVAL and not (run / "model").exists():
            config = [] if name == "default" else ["--config", name]
            pretrain(*config, "--data", text, *start, *length, *options.flags, *flags, "--output-dir", run)
    if RIVAL in runs and not (runs[RIVAL] / "model").exists():
        from benchmarks.quality_rival import train_rival

        seconds = 60 * options.budget_minutes if options.budget_minutes else seconds_of(next(iter(runs.values())))
        train_rival(text, options.published if suite.adapts else None, seconds, options.rival_rates, runs[RIVAL])
    return {"published": options.published} | {recipe: str(run / "model") for recipe, run in runs.items()}


def task_flags(name: str, options: argparse.Namespace) -> list[object]:
    """While a recipe is chosen, the development split takes the test's place."""
    root, made = options.data_root, options.output_dir / "splits"
    made.mkdir(exist_ok=True)
    more: list[object] = []
    if name == "chemprot":
        train, dev, test = (root / "chemprot" / f"{each}.jsonl" for each in ("train", "dev", "test"))
        more = ["--metric", "accuracy"]  # which is the micro F1 that papers report
    elif name == "sst-2":  # its validation split is the test, since the real one has no public labels
        header, *rows = (root / "sst-2" / "train.tsv").read_text().splitlines(keepends=True)
        train, dev, test, more = made / "sst.tsv", made / "sst-dev.tsv", root / "sst-2/validation.tsv", ["--epochs", 1]
        train.write_text("".join([header, *rows[:-2000]]))
        dev.write_text("".join([header, *rows[-2000:]]))
    else:
        train, dev, test = (root / "ncbi-disease" / f"{each}.tsv" for each in ("train", "devel", "test"))
    if name == "entities-tenth":
        sentences, train, more = train.read_text().strip().split("\n\n"), made / "tenth.tsv", ["--epochs", 10]
        train.write_text("\n\n".join(sentences[::10]) + "\n")
    return ["--train", train, *(["--test", dev] if options.split == "dev" else ["--dev", dev, "--test", test]), *more]


def compare(name: str, models: dict[str, str], options: argparse.Namespace) -> list[dict[str, Any]]:
    rates = ["--learning-rates", *options.learning_rates] if options.learning_rates else []
    flags = [*task_flags(name, options), "--seeds", options.seeds, *rates]
    found: list[dict[str, Any]] = json.loads(pretrain("compare", *models.values(), *flags))["models"]
    return found


def blimp(models: dict[str, str], options: argparse.Namespace) -> list[dict[str, Any]]:
    """The first pairs of each file choose, and the last are reported. The interval is Wilson's, over pairs."""
    folder, count = options.output_dir / "splits" / f"blimp-{options.split}", 0
    folder.mkdir(parents=True, exist_ok=True)
    for path in (options.data_root / "blimp").glob("*.jsonl.gz"):
        lines = gzip.decompress(path.read_bytes()).splitlines(keepends=True)
        size = min(options.pairs, len(lines) // 2)
        (folder / path.stem).write_bytes(b"".join(lines[:size] if options.split == "dev" else lines[-size:]))
        count += size
    means = [json.loads(pretrain("evaluate", model, "--pairs", folder))["pair_accuracy"] for model in models.values()]
    intervals = [binomtest(round(mean * count), count).proportion_ci(method="wilson") for mean in means]
    return [{"mean": mean, "interval": list(interval)} for mean, interval in zip(means, intervals, strict=True)]


def cell(score: dict[str, Any]) -> str:
    def ranged(name: str, interval: str, sign: str) -> str:
        return "{:{sign}.1f} ({:{sign}.1f} to {:{sign}.1f})".format(
            *(100 * each for each in (score[name], *score[interval])), sign=sign
        )

    against = f"; {ranged('difference', 'difference_interval', '+')}, {score['verdict']}" if "verdict" in score else ""
    return ranged("mean", "interval", "") + against


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--data-root", type=Path, required=True)
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--recipes", nargs="+", required=True, help=f"each with any flags; also default and {RIVAL}")
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--max-steps", type=int)
    length.add_argument("--budget-minutes", type=float)
    parser.add_argument("--flags", type=shlex.split, default=[], help="for every recipe")
    parser.add_argument("--scores", nargs="*", help="some of the suite's; none only trains")
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--published", default=PUBLISHED)
    parser.add_argument("--vocab-size", type=int, default=8192)
    parser.add_argument("--rival-rates", type=float, nargs="+", default=[5e-4, 1e-3, 2e-3])
    parser.add_argument("--learning-rates", nargs="+", help="of fine-tuning; default: compare's own search")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--pairs", type=int, default=40, help="of each BLiMP file")
    options = parser.parse_args()
    suite = SUITES[options.suite]
    names = suite.scores if options.scores is None else options.scores
    if not set(names) <= set(suite.scores):
        parser.error(f"--scores: this suite has {', '.join(suite.scores)}")
    if options.recipes[0] == RIVAL and options.max_steps:
        parser.error(f"with --max-steps, {RIVAL} gets the seconds of the first recipe, so name one before it")
    options.output_dir.mkdir(parents=True, exist_ok=True)
    models = train(options, suite)
    columns = [blimp(models, options) if name == "blimp" else compare(name, models, options) for name in names]
    print("| Model |", *(f"{name} |" for name in names), "\n|" + "---|" * (1 + len(names)))
    for number, model in enumerate(models):
        print(f"| {model} |", *(f"{cell(column[number])} |" for column in columns))


if __name__ == "__main__":
    main()
