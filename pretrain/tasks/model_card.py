"""The model card in every folder that holds a model: what it is, its lineage, its scores and a program that runs it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from torch import nn

import pretrain
from pretrain.model import ModelConfig
from pretrain.model.io.huggingface import input_names
from pretrain.store.files import write_text
from pretrain.store.lineage import Lineage, write_lineage
from pretrain.tasks.record import Record

_TEXT, _PIPELINE = (
    '"It was a fine day in Paris."',
    'from transformers import pipeline\n\nrun = pipeline("{}", model=".")\n',
)
_ANSWER = """\
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained("."), AutoModelForQuestionAnswering.from_pretrained(".")
inputs = tokenizer("Where?", "It was a fine day in Paris.", return_tensors="pt")
outputs = model(**inputs)
start = outputs.start_logits[0].argmax()
end = start + outputs.end_logits[0, start:].argmax()
print(tokenizer.decode(inputs.input_ids[0, start : end + 1]))"""
_ENCODE = f"""\
from transformers import AutoModel, AutoTokenizer

inputs = AutoTokenizer.from_pretrained(".")({_TEXT}, return_tensors="pt")
print(AutoModel.from_pretrained(".")(**inputs).last_hidden_state)"""
_EMBED = f'from sentence_transformers import SentenceTransformer\n\nprint(SentenceTransformer(".").encode([{_TEXT}]))'
# For each task and each kind of pretrained model: the hub's name for it, and a program or a pipeline's arguments.
_USES = {
    "classes": ("text-classification", "{text}"),
    "labels": ("text-classification", "{text}, top_k=None"),
    "score": ("text-classification", '{text}, function_to_apply="none"'),
    "tags": ("token-classification", '{text}, aggregation_strategy="first" if run.tokenizer.is_fast else "simple"'),
    "answers": ("question-answering", _ANSWER),
    "search": ("sentence-similarity", _EMBED),
    "masked words": ("fill-mask", 'f"It was a {run.tokenizer.mask_token} day."'),
    "encoder": ("feature-extraction", _ENCODE),
}


@dataclass(frozen=True)
class Card:
    name: str
    kind: str  # a key of `_USES`
    config: ModelConfig
    lineage: Lineage
    parameters: int
    remarks: Sequence[str] = ()
    takes_pairs: bool = False
    onnx_outputs: Sequence[str] = ()  # if the folder holds an ONNX file

    def write(self, folder: Path, sections: Iterable[str]) -> None:
        """With the lineage, in a file that the cards of models that derive from this one are made from."""
        use = self._onnx_use() if self.onnx_outputs else self._stock_use()
        if self.kind not in ("masked words", "encoder"):
            use += f"\n\nFor a whole file: {code('pretrain predict . --data texts.csv --predictions answers.jsonl')}"
        parts = [f"---\n{yaml.safe_dump(self._header())}---", f"# {code(self.name)}", self._about(), "## Use", use]
        write_text(folder / "README.md", "\n\n".join([*parts, *sections]) + "\n")
        write_lineage(folder, self.lineage)

    def _header(self) -> dict[str, Any]:
        header: dict[str, Any] = {"tags": [self.config.model_type, *["onnx"] * bool(self.onnx_outputs)]}
        header["pipeline_tag"] = _USES[self.kind][0]
        if not self.onnx_outputs:
            header["library_name"] = "sentence-transformers" if self.kind == "search" else "transformers"
        if self.lineage and self.lineage[-1].on_hub:
            header["base_model"] = self.lineage[-1].name
        return header

    def _about(self) -> str:
        config, lineage = self.config, self.lineage
        about = (
            f"A {config.title} model of {config.num_hidden_layers} layers x {config.hidden_size}, with "
            f"{self.parameters / 1e6:.1f}M parameters and {config.vocab_size:,} tokens in its vocabulary. "
            f"It takes sequences of up to {config.max_length} tokens. Saved by pretrain {pretrain.__version__}."
        )
        if lineage:
            names = ", which derives from ".join(code(each.name) for each in lineage)
            about += f" It derives from {names}. {'Their licences apply' if lineage[1:] else 'Its licence applies'}."
        return " ".join([about, *self.remarks])

    def _stock_use(self) -> str:
        task, use = _USES[self.kind]
        if "import" not in use:
            text = f'{{"text": "Where?", "text_pair": {_TEXT}}}' if self.takes_pairs else _TEXT
            use = f"{_PIPELINE.format(task)}print(run({use.replace('{text}', text)}))"
        return block("python", use)

    def _onnx_use(self) -> str:
        texts = (
            '["Where?", "Did it rain?"], ' * (self.takes_pairs or self.kind == "answers") + f'[{_TEXT}, "It rained."]'
        )
        program = (
            "import onnxruntime\nfrom transformers import AutoTokenizer\n\n"
            'tokenizer = AutoTokenizer.from_pretrained(".")\n'
            f'inputs = tokenizer({texts}, padding=True, truncation=True, return_tensors="np")\n'
            f'[{", ".join(self.onnx_outputs)}] = onnxruntime.InferenceSession("model.onnx").run(None, dict(inputs))'
        )
        about = f"The inputs are {', '.join(map(code, input_names(self.config)))}: int64, of shape [batch, length]."
        labels = " `id2label` in `config.json` names the logits." * (self.kind in ("classes", "labels", "tags"))
        return f"{about}{labels}\n\n{block('python', program)}"


def count_parameters(model: nn.Module) -> int:
    """Without those of the pretraining heads that a task's network has frozen."""
    return sum(each.numel() for each in model.parameters() if each.requires_grad)


def finetuning_sections(record: Record) -> Iterator[str]:
    if record.train:
        settings = ", ".join(f"{code(name)} {value}" for name, value in record.settings.items())
        yield "## Training"
        examples = f"{record.train_examples:,} examples of {code(record.train)}"
        yield f"Fine-tuned for {code(record.task)} on {examples}: {settings}."
    if not record.scores:  # a student's, without a test
        return
    yield "## Scores"
    test = f"of {code(record.test)}" if record.test else "that were held out of the training file"
    yield f"On {record.test_examples:,} examples {test}."
    yield table("Metric", {"Score": record.scores})


def table(corner: str, columns: Mapping[str, Mapping[str, float | None]]) -> str:
    """A row for each name in the last column."""
    lines = [f"| {corner} | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    for name in list(columns.values())[-1]:
        values = ("" if each.get(name) is None else f"{each[name]:.4f}" for each in columns.values())
        lines.append(f"| {code(name.replace('|', '/'))} | {' | '.join(values)} |")
    return "\n".join(lines)


def code(text: str) -> str:
    """Markdown shows whatever stands in a code span as it is."""
    text = " ".join(text.split())
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text else f"`{text}`"


def block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
