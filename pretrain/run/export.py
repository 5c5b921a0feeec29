"""A saved model as a `transformers` folder or an ONNX file, which is tried out before it gets its name."""

import importlib.util
from pathlib import Path

from pretrain.config.commands import ExportSettings
from pretrain.errors import UserError
from pretrain.evaluate import output, saved
from pretrain.files import write_text
from pretrain.model import Encoder, ModelConfig
from pretrain.model.classifier import Classifier, is_classifier, load_classifier
from pretrain.model.onnx_file import write_onnx
from pretrain.model.stock import save_stock, save_tokenizer
from pretrain.parallel import Group
from pretrain.run import export_checks
from pretrain.run.card import model_card


def export(source: saved.Source, settings: ExportSettings) -> str:
    """Returns what to tell the user."""
    as_onnx, alone = settings.format == "onnx", Group()
    if as_onnx:
        _require_onnx()
    elif not settings.head:
        raise UserError("--no-head is for --format onnx: transformers' AutoModel leaves the head out by itself")
    output.check_free(settings.output_dir)
    config = saved.open_config(source, alone)
    _, tokenizer = saved.open_tokenizer(config, source, settings, alone)
    model, new = _open(config, source, settings)

    with output.new_folder(settings.output_dir) as folder:
        save_tokenizer(tokenizer, config, folder)
        _save(model, folder)
        export_checks.check_tokenizer(tokenizer, folder)
        if as_onnx:
            (folder / "model.safetensors").unlink()
            write_onnx(model, folder / "model.onnx", settings.head)
            check = export_checks.check_onnx(model, folder / "model.onnx", settings.head)
        else:
            check = export_checks.check_stock(model, folder)
        write_text(folder / "README.md", model_card(model, new, source, settings))
    step = f", step {source.record['step']}," if source.record else ""
    return f"Exported {source.location}{step} to {settings.output_dir}\n{check}"


def _open(
    config: ModelConfig, source: saved.Source, settings: ExportSettings
) -> tuple[Encoder | Classifier, list[str]]:
    if is_classifier(source.location):
        return load_classifier(config, source.location).eval(), []
    model, new = saved.open_model(config, source, Group())
    if "masked-word head" in new and settings.head:
        raise UserError(
            f"{source.location} has no masked-word head: export its encoder alone with --format onnx --no-head"
        )
    return model.eval(), new


def _save(model: Encoder | Classifier, folder: Path) -> None:
    if isinstance(model, Classifier):
        model.save(folder)
    else:
        save_stock(model, folder)


def _require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxruntime") if importlib.util.find_spec(name) is None]:
        raise UserError(f"--format onnx needs more packages: pip install {' '.join(missing)}")
