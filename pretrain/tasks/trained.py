"""A saved model with the head that it has, ready to answer: ours, the hub's, or an ONNX export."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from pretrain.config.saved_model import SavedModelSettings
from pretrain.errors import UserError
from pretrain.model import ModelConfig, build_model
from pretrain.model.classifier import Classifier
from pretrain.model.config_files import read_stock_values
from pretrain.model.families.table import new_classifier, parse_config
from pretrain.model.io import pretrained
from pretrain.model.io.huggingface import CLASSIFYING, load_classifier, save_stock, saved_for
from pretrain.model.io.sentence_transformers import read_sentence_files, write_sentence_files
from pretrain.model.networks import ANSWERING, TAGGING, Embedder, Tagger
from pretrain.model.pooling import Pooling, read_pooling
from pretrain.model.size import require_room
from pretrain.parallel import Group
from pretrain.tasks.answer_head import AnswerHead, stored_limits
from pretrain.tasks.heads import ClassHead, Head, LabelsHead, ScoreHead, TagHead
from pretrain.tasks.onnx_network import OnnxNetwork, is_onnx_folder
from pretrain.tasks.search_heads import SearchHead
from pretrain.tasks.text_setup import AnswerLimits, TextSetup


@dataclass(frozen=True)
class Trained:
    task: str  # as --task has it. An embedder's is search
    head: Head
    setup: TextSetup
    network: nn.Module  # of a model that is not ONNX, only rank 0 holds the weights

    def write(self, folder: Path) -> None:
        """All but its tokenizer, for the stock libraries."""
        network, setup = self.network, self.setup
        if isinstance(network, Embedder):
            network.write(folder)
            write_sentence_files(folder, network.config.sentence_files)
        elif isinstance(network, Tagger):
            self.head.write_model(network, setup, folder)
        else:
            assert isinstance(network, Classifier)
            save_stock(network, folder)

    def require_one_score(self) -> None:
        if self.task == "score" and (count := len(self.head.labels)) > 1:
            raise UserError(f"{self.setup.location} gives {count} scores for a text, and only one can be used here")


def has_task_head(location: str) -> bool:
    return any(saved_for(location, task) for task in (CLASSIFYING, TAGGING, ANSWERING))


def open_trained(
    location: str, settings: SavedModelSettings, group: Group, max_length: int | None = None, *, to_save: bool = False
) -> Trained:
    """Collective. A model without a task's head is an embedder, by default of the mean of its tokens' vectors."""
    config = pretrained.open_config(location, group)
    if getattr(config, "sinusoidal_pos_embds", False) and not to_save:
        # That only says how DistilBERT's table of positions was made, and the table is among its weights.
        fast = parse_config(config.stock_values() | {"sinusoidal_pos_embds": False}, location)
        config = fast.model_copy(update={"sentence_files": config.sentence_files})
    require_room(config, group, copies=1, more_on_root=1)
    task, labels = group.on_root(lambda: _task_and_labels(location))
    name, tokenizer = pretrained.open_tokenizer(config, location, settings, group)
    setup = TextSetup(location, config, tokenizer, group.on_root(lambda: pretrained.saved_length(config, name)))
    if task == "answers":
        length, stated = group.on_root(lambda: stored_limits(location))
        setup.max_length, setup.answer_limits = min(length, setup.max_length), AnswerLimits(**stated)
    setup.pooling = Pooling(**group.on_root(lambda: asdict(_pooling(task, config, location))))
    setup.max_length = min(setup.pooling.max_length or setup.max_length, config.max_length)
    setup.max_length = pretrained.check_length(config, max_length or setup.max_length)
    setup.pooling, setup.is_cross_encoder = setup.pooling.within(max_length or config.max_length), task == "score"
    heads = {"classes": ClassHead, "score": ScoreHead, "labels": LabelsHead, "tags": TagHead}
    head = heads[task](labels) if task in heads else AnswerHead() if task == "answers" else SearchHead()
    if group.on_root(lambda: is_onnx_folder(location)):
        return Trained(task, head, setup, group.build(lambda: OnnxNetwork(Path(location), config, task)))
    network = _network(task, head, setup, group).eval()
    if task not in ("tags", "search"):
        setup.config = pretrained.with_its_token_types(config, name, group)
    return Trained(task, head, setup, network)


def _task_and_labels(location: str) -> tuple[str, list[str]]:
    if not (saved_for(location, CLASSIFYING) or saved_for(location, TAGGING)):
        return "answers" if saved_for(location, ANSWERING) else "search", []
    values = read_stock_values(location)
    labels, problem = _labels(values, location), values.get("problem_type")
    if saved_for(location, TAGGING):
        return "tags", labels
    is_score = problem == "regression" or len(labels) == 1
    return "labels" if problem == "multi_label_classification" else "score" if is_score else "classes", labels


def _labels(values: dict[str, Any], location: str) -> list[str]:
    try:
        names = {int(number): str(name) for number, name in (values.get("id2label") or {}).items()}
        count = len(names) or int(values.get("num_labels") or 2)
        return [names[number] if names else f"LABEL_{number}" for number in range(min(count, 1 << 22))]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(f"the id2label in the config.json of {location} must name each label from 0 on") from None


def _pooling(task: str, config: ModelConfig, location: str) -> Pooling:
    """A cross-encoder's holds only its prompt and its length."""
    files = config.sentence_files if task == "search" else read_sentence_files(location, cross_encoder=True)
    return read_pooling(files, location, trains=False) if files else Pooling(normalizes=False)


def _network(task: str, head: Head, setup: TextSetup, group: Group) -> nn.Module:
    config, location = setup.config, setup.location
    if task == "search":
        embedder = Embedder(pretrained.open_model(config, location, group)[0], setup.pooling)
        group.on_root(lambda: embedder.load_dense(location))
        return embedder
    if task in ("tags", "answers"):
        kind = TAGGING if task == "tags" else ANSWERING
        tagger = group.build(lambda: Tagger(build_model(config), len(head.labels), 0, kind))
        group.on_root(lambda: tagger.load(location))
        return tagger
    return group.build(
        lambda: new_classifier(build_model(config), head.labels) if group.rank else load_classifier(config, location)
    )
