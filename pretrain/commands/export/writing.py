"""A saved model as a `transformers` folder or an ONNX file, which is verified before it is moved into place."""

import importlib.util

from pretrain.commands.export import ExportSettings, verification
from pretrain.commands.export.average import last_checkpoints, load_average
from pretrain.commands.export.model_card import model_card
from pretrain.errors import UserError
from pretrain.model import Encoder, ModelConfig
from pretrain.model.classifier import Classifier
from pretrain.model.encoder import WORD_HEAD
from pretrain.model.io import output_folder, pretrained
from pretrain.model.io.huggingface import is_classifier, load_classifier, save_stock, save_tokenizer
from pretrain.model.io.onnx_export import write_onnx
from pretrain.parallel import Group
from pretrain.store.files import write_text
from pretrain.store.lineage import exported_lineage, write_lineage
from pretrain.store.locate import SavedModel


def write_export(source: SavedModel, settings: ExportSettings) -> str:
    """Returns what to tell the user."""
    as_onnx, alone = settings.format == "onnx", Group()
    if as_onnx:
        _require_onnx()
    elif not settings.head:
        raise UserError("--no-head is for --format onnx: transformers' AutoModel leaves the head out by itself")
    output_folder.check_free(settings.output_dir)
    averaged = last_checkpoints(source, settings.average_last) if settings.average_last else []
    config = pretrained.open_config(source.location, alone)
    name, tokenizer = pretrained.open_tokenizer(config, source.location, settings, alone)
    model, new = _open(config, source, settings)
    if averaged and isinstance(model, Encoder):
        load_average(model, averaged)
    steps = [each.step for each in averaged] if len(averaged) > 1 else []

    with output_folder.new_folder(settings.output_dir) as folder:
        length = pretrained.saved_length(config, name) if isinstance(model, Classifier) else None
        save_tokenizer(tokenizer, config, folder, length)
        save_stock(model, folder)
        verification.check_tokenizer(tokenizer, folder)
        if as_onnx:
            (folder / "model.safetensors").unlink()
            write_onnx(model, folder / "model.onnx", settings.head)
            check = verification.check_onnx(model, folder / "model.onnx", settings.head)
        else:
            check = verification.check_stock(model, folder)
        write_lineage(folder, exported_lineage(source))
        write_text(folder / "README.md", model_card(model, new, source, settings, steps))
    step = f", step {source.record['step']}," if source.record else ""
    step = f", as the mean of steps {', '.join(map(str, steps))}," if steps else step
    return f"Exported {source.location}{step} to {settings.output_dir}\n{check}"


def _open(config: ModelConfig, source: SavedModel, settings: ExportSettings) -> tuple[Encoder | Classifier, list[str]]:
    if is_classifier(source.location):
        return load_classifier(config, source.location).eval(), []
    model, new = pretrained.open_model(config, source.location, Group())
    if WORD_HEAD in new and settings.head:
        raise UserError(
            f"{source.location} has neither a masked-word head nor one that classifies whole texts. It is a "
            "transformers model already, so use it as it is, or export its encoder alone with --format onnx --no-head"
        )
    return model.eval(), new


def _require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxruntime") if importlib.util.find_spec(name) is None]:
        raise UserError(f"--format onnx needs more packages: pip install {' '.join(missing)}")
