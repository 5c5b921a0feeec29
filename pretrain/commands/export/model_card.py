"""The model card: what a model is, how it was trained and on how much, and what it scored."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

import pretrain
from pretrain.commands.export import ExportSettings
from pretrain.model import Encoder
from pretrain.model.classifier import Classifier
from pretrain.model.io.huggingface import input_names
from pretrain.model.io.onnx_export import output_names
from pretrain.objectives import objective_named
from pretrain.plan.plan import Plan
from pretrain.privacy import public_settings
from pretrain.run.metric_rows import eval_loss
from pretrain.store.lineage import exported_lineage
from pretrain.store.locate import SavedModel
from pretrain.store.migrations.runs import RUN_VERSION
from pretrain.store.run_folder import RunFolder

# These say where a run was kept, and nothing about its model.
_HOUSEKEEPING = re.compile(r"checkpoint_.*|keep_.*|stall_timeout")


def model_card(
    model: Encoder | Classifier, new_heads: list[str], source: SavedModel, settings: ExportSettings, averaged: list[int]
) -> str:
    """`averaged` has the steps whose mean the model is, if it is one."""
    config, record = model.config, source.record
    plan = Plan.load(record) if record else None
    task = "text-classification" if isinstance(model, Classifier) else "fill-mask"
    lineage = exported_lineage(source)
    header: dict[str, Any] = {"tags": [config.model_type, *["onnx"] * (settings.format == "onnx")]}
    header |= {"pipeline_tag": task if settings.head else "feature-extraction"}
    header |= {"library_name": "transformers"} if settings.format == "hf" else {}
    if lineage and lineage[-1].on_hub:
        header["base_model"] = lineage[-1].name

    parameters = sum(parameter.numel() for parameter in model.parameters())
    about = (
        f"A {config.title} model of {config.num_hidden_layers} layers x {config.hidden_size}, with "
        f"{parameters / 1e6:.1f}M parameters and {config.vocab_size:,} tokens in its vocabulary. "
        f"It takes sequences of up to {config.max_length} tokens."
    )
    if lineage:
        names = ", which derives from ".join(_code(each.name) for each in lineage)
        about += f" It derives from {names}. {'Their licences apply' if lineage[1:] else 'Its licence applies'}."
    if plan and not any(phase.data.sentence_pairs for phase in plan.phases) and config.has_sentence_head:
        about += " This run did not train the pooler or the next-sentence head."
    if new_heads and settings.format == "hf":
        about += f" These parts have random weights: {', '.join(new_heads)}."
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {_code(settings.output_dir.expanduser().resolve().name)}",
        about,
        "## Use",
        _onnx_use(model, settings.head) if settings.format == "onnx" else _stock_use(task),
        *(
            _training(plan, record, source.run, averaged)
            if plan and record
            else ["## Training", "No record of its training came with it."]
        ),
    ]
    return "\n\n".join(parts) + "\n"


def _stock_use(task: str) -> str:
    text = 'f"It was a {run.tokenizer.mask_token} day."' if task == "fill-mask" else '"It was a fine day."'
    return _block("python", f'from transformers import pipeline\n\nrun = pipeline("{task}", model=".")\nrun({text})')


def _onnx_use(model: Encoder | Classifier, head: bool) -> str:
    inputs, outputs = ", ".join(map(_code, input_names(model.config))), ", ".join(output_names(head))
    code = (
        "import onnxruntime\nfrom transformers import AutoTokenizer\n\n"
        'tokenizer = AutoTokenizer.from_pretrained(".")\n'
        'inputs = tokenizer(["It was a fine day.", "It rained."], padding=True, return_tensors="np")\n'
        f'[{outputs}] = onnxruntime.InferenceSession("model.onnx").run(None, dict(inputs))'
    )
    return f"The inputs are {inputs}: int64, of shape [batch, length].\n\n{_block('python', code)}"


def _training(plan: Plan, record: dict[str, Any], run: str | None, averaged: list[int]) -> Iterator[str]:
    batch, corpus, step = plan.first.batch.global_batch_size, plan.corpus, record["step"]
    epochs = step * batch / corpus.samples
    yield "## Training"
    amount = (
        f"each of {batch:,} samples of up to {plan.first.data.max_seq_length} tokens: "
        f"{epochs:.3g} epochs over {corpus.tokens:,} tokens in {corpus.documents:,} documents"
    )
    if len(plan.phases) > 1 or plan.first.ramp.steps:
        amount = f"which took {record['total_tokens']:,} tokens in all. The recipe has their data and their batch sizes"
    yield f"{step:,} of {plan.max_steps:,} planned steps, {amount}. Exported by pretrain {pretrain.__version__}."
    yield "## Scores"
    mean = f"The weights are the mean of steps {', '.join(map(str, averaged))}, which was not evaluated"
    yield f"{mean}: `python -m pretrain evaluate` scores it on any text." if averaged else _scores(record, run)
    recipe = {
        name: value for name, value in public_settings(plan.settings).items() if not _HOUSEKEEPING.fullmatch(name)
    }
    yield "## Recipe"
    yield "A file for `python -m pretrain --config`, once its paths are completed."
    yield _block("yaml", yaml.safe_dump(recipe | {"format_version": RUN_VERSION}, allow_unicode=True).rstrip())


def _scores(record: dict[str, Any], run: str | None) -> str:
    if record["observers"]["evaluation"]["loss"] is None:
        return "This step was not evaluated: `python -m pretrain evaluate` scores it on any text."
    after, before = _metrics_row(record, run), record["observers"]["evaluation"]["before"] or {}
    columns = {"Before training": before, "This model": after} if before else {"This model": after}
    lines = [f"| On held-out text | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    for name in (name for name in after if name.startswith(("eval_", "unigram_"))):
        values = ("" if each.get(name) is None else f"{each[name]:.4f}" for each in columns.values())
        lines.append(f"| {_code(name)} | {' | '.join(values)} |")
    note = "Losses are in nats for each masked token. `unigram_loss` is what word frequencies alone score."
    return "\n".join([*lines, "", note])


def _metrics_row(record: dict[str, Any], run: str | None) -> dict[str, Any]:
    """All the scores of the checkpoint's step, or just its own loss if it has been moved away from its run."""
    path, loss = RunFolder(Path(run or "")).metrics, record["observers"]["evaluation"]["loss"]
    if run and path.is_file():
        with path.open("rb") as file:
            for line in file:
                if line.startswith(b'{"step": %d,' % record["step"]) and line.endswith(b"\n"):
                    row: dict[str, Any] = json.loads(line)
                    if eval_loss(row) == loss:
                        return row
    return {f"eval_{objective_named(record['settings']['objective']).loss_names[0]}": loss}


def _code(text: str) -> str:
    """Markdown shows whatever stands in a code span as it is."""
    text = " ".join(text.split())
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text else f"`{text}`"


def _block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
