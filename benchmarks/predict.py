"""`predict` against the stock libraries, in CPU seconds on one thread: its speed, its answers and its memory.

python -m benchmarks.predict speed --squad XQUAD.json --old-python PYTHON [--cases tags ...] [--turns 2]
python -m benchmarks.predict memory --squad XQUAD.json --model MODEL [--rows 10000 100000]
python -m benchmarks.predict f1 --squad XQUAD.json

The texts are the sentences of the file's paragraphs, or its questions. `transformers` 5 has no pipeline for questions,
so PYTHON is one with release 4. Each side has a process of its own, and its time is all but the imports.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

MODELS = {
    "tags": "dslim/bert-base-NER",
    "classes": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "vectors": "sentence-transformers/all-MiniLM-L6-v2",
    "answers": "distilbert/distilbert-base-cased-distilled-squad",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
Rows = list[dict[str, Any]]


def paragraphs(path: Path) -> Rows:
    return [each for article in json.loads(path.read_text())["data"] for each in article["paragraphs"]]


def rows_for(case: str, path: Path) -> Rows:
    if case in ("answers", "rerank"):
        return [
            {"question": q["question"], "context": each["context"]} for each in paragraphs(path) for q in each["qas"]
        ]
    return [
        {"text": text} for each in paragraphs(path) for text in re.split(r"(?<=[a-z)]\.) (?=[A-Z])", each["context"])
    ]


def write(path: Path, rows: Any) -> Path:
    with path.open("w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)
    return path


def read(path: Path) -> Rows:
    with path.open() as file:
        return [json.loads(line) for line in file]


def stock_rows(case: str, rows: Rows, batch_size: int) -> Rows:
    """In batches that are sorted by their tokens. sentence-transformers sorts by itself."""
    if case == "vectors":
        from sentence_transformers import SentenceTransformer

        vectors = SentenceTransformer(MODELS[case], device="cpu").encode(
            [row["text"] for row in rows], batch_size=batch_size
        )
        return [{"vector": vector} for vector in vectors.tolist()]
    if case == "rerank":
        from sentence_transformers import CrossEncoder

        pairs = [(row["question"], row["context"]) for row in rows]
        scores = CrossEncoder(MODELS[case], device="cpu").predict(pairs, batch_size=batch_size)
        return [{"score": score} for score in scores.tolist()]
    import transformers

    task, options = {
        "tags": ("token-classification", {"aggregation_strategy": "first"}),
        "classes": ("text-classification", {}),
        "answers": ("question-answering", {"max_answer_len": 30}),
    }[case]
    run = transformers.pipeline(task, MODELS[case], device="cpu")
    order = np.argsort([len(ids) for ids in run.tokenizer([" ".join(row.values()) for row in rows])["input_ids"]])
    outputs = run([rows[n] if case == "answers" else rows[n]["text"] for n in order], batch_size=batch_size, **options)
    if case == "tags":
        outputs = [
            {"entities": [{**each, "label": each["entity_group"], "score": float(each["score"])} for each in own]}
            for own in outputs
        ]
    return [outputs[place] for place in np.argsort(order)]


def one_side(options: argparse.Namespace) -> None:
    from transformers import AutoTokenizer, BertModel, DistilBertModel, pipeline  # noqa: F401

    case, source, target = options.cases[0], options.folder / "in.jsonl", options.folder / f"{options.side}.jsonl"
    if options.side == "pretrain":
        import pretrain.commands.predict.job
    elif case in ("vectors", "rerank"):
        import sentence_transformers  # noqa: F401
    started = time.process_time()
    if options.side == "pretrain":
        pretrain.predict(MODELS[case], data=source, predictions=target, device="cpu", precision=options.precision)
    else:
        write(target, stock_rows(case, read(source), options.batch_size))
    print(time.process_time() - started)


def difference(case: str, ours: dict[str, Any], theirs: dict[str, Any]) -> float | None:
    """The largest between their numbers, or None if the answers differ."""
    if case == "vectors":
        return float(np.abs(np.subtract(ours["vector"], theirs["vector"])).max())
    first, second = (row.get("entities", [row]) for row in (ours, theirs))
    keys = ("answer",) if case == "answers" else ("label", "start", "end")
    if [[each.get(key) for key in keys] for each in first] != [[each.get(key) for key in keys] for each in second]:
        return None
    return max((abs(a["score"] - b["score"]) for a, b in zip(first, second, strict=True)), default=0.0)


def on_one_thread(*command: Any) -> subprocess.Popen[str]:
    threads = {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    return subprocess.Popen(list(map(str, command)), env=os.environ | threads, stdout=subprocess.PIPE, text=True)


def speed(options: argparse.Namespace) -> None:
    for case in options.cases:
        rows = rows_for(case, options.squad)
        rows, seconds = rows[:: -(-len(rows) // options.rows[0])], {"pretrain": [], "stock": []}
        for _ in range(options.turns):
            with tempfile.TemporaryDirectory() as scratch:
                write(Path(scratch, "in.jsonl"), rows)
                for side, spent in seconds.items():
                    python = options.old_python if (side, case) == ("stock", "answers") else sys.executable
                    flags = ["--cases", case, "--side", side, "--folder", scratch]
                    printed = on_one_thread(python, "-m", __spec__.name, *sys.argv[1:], *flags).communicate()[0]
                    spent.append(float(printed.splitlines()[-1]))
                both = zip(*(read(Path(scratch, f"{side}.jsonl")) for side in seconds), strict=True)
                gaps = [gap for pair in both if (gap := difference(case, *pair)) is not None]
        ours, stock = map(statistics.fmean, seconds.values())
        ratios = ", ".join(f"{b / a:.2f}" for a, b in zip(*seconds.values(), strict=True))
        print(
            f"{case:8}{len(rows) / ours:7.1f} rows/s against {len(rows) / stock:.1f}: {stock / ours:.2f}x ({ratios}). "
            f"{len(gaps)} of {len(rows)} answers agree; their scores differ by {statistics.median(gaps):.1g} "
            f"in the median and {max(gaps):.1g} at most",
            flush=True,
        )


def memory(options: argparse.Namespace) -> None:
    for count in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            source = write(Path(scratch, "in.jsonl"), islice(cycle(rows_for("classes", options.squad)), count))
            flags = ["--data", source, "--predictions", Path(scratch, "out.jsonl"), "--device", "cpu"]
            _, status, usage = os.wait4(
                on_one_thread(sys.executable, "-m", "pretrain", "predict", options.model, *flags).pid, 0
            )
        print(
            f"{count:9,} rows: {usage.ru_maxrss / 1024:.0f} MiB at the peak" if not status else "it failed", flush=True
        )


def f1(options: argparse.Namespace) -> None:
    """`finetune --epochs 0` against a loop as in BERT's recipe."""
    import transformers

    import pretrain
    from benchmarks.stock_answers import best_answers, read_questions, squad_scores

    name, questions = MODELS["answers"], read_questions(options.squad)
    model, tokenizer = (
        kind.from_pretrained(name) for kind in (transformers.AutoModelForQuestionAnswering, transformers.AutoTokenizer)
    )
    print("stock loop", squad_scores(questions, best_answers(model, tokenizer, questions, 30)), flush=True)
    ours = pretrain.finetune(name, task="answers", test=options.squad, epochs=0, device="cpu")
    print("pretrain  ", {"f1": ours.f1, "exact_match": ours.exact_match})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["speed", "memory", "f1"])
    parser.add_argument("--squad", type=Path, required=True)
    parser.add_argument("--old-python", default=sys.executable)
    parser.add_argument("--cases", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--model", default=MODELS["vectors"])
    parser.add_argument("--rows", nargs="+", type=int, default=[10_000, 100_000])
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--precision", help="of pretrain's side")
    parser.add_argument("--turns", type=int, default=2)
    for flag, kind in (("--side", str), ("--folder", Path)):
        parser.add_argument(flag, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    (one_side if options.side else {"speed": speed, "memory": memory, "f1": f1}[options.measure])(options)
