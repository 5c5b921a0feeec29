"""What TensorBoard shows beside the plain curves: a layout, the hyperparameters, and pages of text."""

import re
import string
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import metadata as layout_metadata
from tensorboard.plugins.hparams import api_pb2, plugin_data_pb2
from tensorboard.plugins.hparams import metadata as hparams_metadata
from tensorboard.plugins.text import metadata as text_metadata

ADDRESS = "http://localhost:6006/#custom_scalars"

_HYPERPARAMETERS = (
    *("model", "init_from", "weight_init", "objective", "max_seq_length", "global_batch_size", "max_steps"),
    *("optimizer", "learning_rate", "lr_schedule", "warmup_steps", "weight_decay", "dropout", "mask_rate"),
    *("precision", "seed"),
)
_ENTITIES = {ord(character): f"&#{ord(character)};" for character in string.punctuation + "\n\r"}


def layout(loss: str, charts: Mapping[str, str], eval_sets: Sequence[str], scaled: bool) -> Summary:
    """The Custom Scalars tab. It gives all lines of one run the same colour, so few charts have more than one."""
    learning = {
        "Training loss": ["train/loss"],
        "Held-out loss and unigram level": [f"eval/{loss}", "eval/unigram_loss"],
        **{title: [f"eval/{name}"] for name, title in charts.items()},
        **{f"Loss on {name}": [f"eval/{loss}/{name}"] for name in eval_sets[1:]},
    }
    stability = {
        "Learning rate": ["train/learning_rate"],
        "Gradient norm": ["train/grad_norm"],
        **({"Loss scale": ["train/loss_scale"]} if scaled else {}),
        "Health problems standing": ["health/problems"],
    }
    pace = {
        "Tokens a second": ["train/tokens_per_second"],
        "Seconds computing": ["train/compute_seconds"],
        "Seconds in exchange and update": ["train/exchange_seconds"],
        "Seconds waiting for data": ["train/data_seconds"],
    }
    whole = layout_pb2.Layout()
    for title, section in {"Learning": learning, "Stability": stability, "Step time": pace}.items():
        category = whole.category.add(title=title)
        for name, tags in section.items():
            category.chart.add(title=name).multiline.tag.extend(f"^{re.escape(tag)}$" for tag in tags)
    tag, kind = layout_metadata.CONFIG_SUMMARY_TAG, layout_metadata.create_summary_metadata()
    return _string(tag, kind, whole.SerializeToString())


def hyperparameters(settings: Mapping[str, Any], scores: Sequence[str]) -> Summary:
    """The HParams tab, which compares the runs under one --logdir."""
    results = [*(f"eval/{name}" for name in scores), "train/loss", "train/tokens_per_second"]
    experiment = api_pb2.Experiment(metric_infos=[{"name": {"tag": tag}} for tag in results])
    session = plugin_data_pb2.SessionStartInfo(start_time_secs=time.time())
    for name in _HYPERPARAMETERS:
        if (value := settings.get(name)) is None:
            continue
        if isinstance(value, str):
            experiment.hparam_infos.add(name=name, type=api_pb2.DATA_TYPE_STRING)
            session.hparams[name].string_value = value
        else:
            experiment.hparam_infos.add(name=name, type=api_pb2.DATA_TYPE_FLOAT64)
            session.hparams[name].number_value = value
    contents = {
        hparams_metadata.EXPERIMENT_TAG: plugin_data_pb2.HParamsPluginData(experiment=experiment),
        hparams_metadata.SESSION_START_INFO_TAG: plugin_data_pb2.HParamsPluginData(session_start_info=session),
    }
    summary = Summary()
    for tag, content in contents.items():
        kind = hparams_metadata.create_summary_metadata(content)
        summary.value.add(tag=tag, metadata=kind, tensor=hparams_metadata.NULL_TENSOR)
    return summary


def paragraphs(tag: str, lines: Iterable[str]) -> Summary:
    return _markdown(tag, "\n\n".join(map(_as_text, lines)))


def table(tag: str, values: Mapping[str, Any]) -> Summary:
    rows = (f"| {_as_text(name)} | {_as_text(str(value))} |" for name, value in values.items())
    return _markdown(tag, "\n".join(["| Name | Value |", "|---|---|", *rows]))


def _as_text(text: str) -> str:
    """Markdown and HTML are made of ASCII punctuation, and an entity is never either."""
    return text.translate(_ENTITIES)


def _markdown(tag: str, source: str) -> Summary:
    return _string(tag, text_metadata.create_summary_metadata(tag, ""), source.encode(errors="replace"))


def _string(tag: str, kind: SummaryMetadata, content: bytes) -> Summary:
    tensor = TensorProto(dtype=DT_STRING, string_val=[content])
    return Summary(value=[Summary.Value(tag=tag, metadata=kind, tensor=tensor)])
