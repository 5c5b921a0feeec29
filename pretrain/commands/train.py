"""The `train` command, which is also the default."""

import math
import signal
from pathlib import Path
from typing import Any, Literal

from pretrain.cli import COMMANDS
from pretrain.cli.call import Result, Row, call, given_keywords
from pretrain.cli.flags import Usage, given_flags
from pretrain.config.request import Request
from pretrain.config.settings import Settings
from pretrain.parallel import Group
from pretrain.run.supervision.signals import INTERRUPTED, Signals
from pretrain.store.run_folder import RunFolder

_COMMAND_LIST = "".join(f"  {name:10}{purpose}\n" for name, purpose in COMMANDS.items())
USAGE = Usage(
    "train",
    common="data init_from model tokenizer output_dir max_steps epochs budget_minutes max_seq_length "
    "global_batch_size learning_rate precision",
    about=f"Commands, each with its own --help:\n{_COMMAND_LIST}\nThe flags below are those of train, the default.",
)


class TrainResult(Result):
    output_dir: Path
    state: Literal["finished", "stopped", "interrupted"]
    step: int
    max_steps: int
    model: Path | None
    """The transformers folder, once the run has finished."""
    loss: float | None
    """On masked words, or an embedder's queries, in the last step."""
    eval_loss: float | None
    """On the first held-out set at the latest evaluation, as is the next."""
    eval_accuracy: float | None
    verdict: str
    """That of `pretrain report`."""
    eval_before: dict[str, float | None]
    """The scores of a model from `init_from`, before training."""
    evaluations: list[Row]
    """The rows of metrics.jsonl that have an evaluation."""

    def __repr_args__(self) -> Any:
        return [pair for pair in super().__repr_args__() if pair[0] != "evaluations"]


def train(**settings: Any) -> TrainResult:
    """Pretrain a model, adapt one with `init_from`, or resume the run in `output_dir`. See `pretrain --help`.

    Ctrl-C saves the run, and then raises KeyboardInterrupt.
    """
    given, signals = Request.of(*given_keywords(Settings, settings)), Signals()
    with call() as group:
        _run(given, group, signals)
        received = max(group.gather(signals.received))
        outcome = group.on_root(lambda: _outcome(RunFolder(given.output_dir)))
    if received:
        _pass_on(received)
    return TrainResult(**outcome)


def main(argv: list[str], group: Group) -> int:
    return _run(Request.of(*given_flags(Settings, argv, USAGE)), group, Signals())


def _run(request: Request, group: Group, signals: Signals) -> int:
    from pretrain.run.train import train

    return train(request, group, signals)


def _outcome(folder: RunFolder) -> dict[str, Any]:
    """Read from the folder, so that a run that had already finished gives the same result again."""
    from pretrain.commands.report.review import review
    from pretrain.commands.report.words import verdict
    from pretrain.run.metric_rows import eval_accuracy, eval_loss

    found = review(folder)
    last, loss = found.evaluations[-1] if found.evaluations else {}, found.columns["loss"][-1:].tolist()
    return {name: found.status[name] for name in ("state", "step", "max_steps")} | {
        "output_dir": str(folder.path),
        "model": str(folder.model) if found.status["state"] == "finished" else None,
        "loss": next(filter(math.isfinite, loss), None),
        "eval_loss": eval_loss(last),
        "eval_accuracy": eval_accuracy(last) if last else None,
        "verdict": verdict(found),
        "eval_before": found.monitor.facts.eval_before,
        "evaluations": found.evaluations,
    }


def _pass_on(number: int) -> None:
    """Raise a signal that was held back until the run was saved. Ctrl-C becomes KeyboardInterrupt, and ends a sweep."""
    if signal.getsignal(number) == signal.SIG_DFL:
        raise SystemExit(INTERRUPTED)
    signal.raise_signal(number)
