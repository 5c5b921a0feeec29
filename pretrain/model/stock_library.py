"""The `transformers` library, which takes seconds to import, and so is imported only when a model needs it."""

import functools
import importlib
import os
from contextlib import ExitStack
from typing import Any

UNDO = ExitStack()  # closing it restores the library's logging settings


@functools.cache
def transformers() -> Any:
    # Given only a pytorch_model.bin, it would ask the hub to open a pull request that converts it.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    import transformers as library

    UNDO.callback(transformers.cache_clear)
    UNDO.callback(library.logging.set_verbosity, library.logging.get_verbosity())
    if library.logging.is_progress_bar_enabled():
        UNDO.callback(library.logging.enable_progress_bar)
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library


def submodule(name: str) -> Any:
    """The library replaces its own module as it loads, so a submodule is not always an attribute of it."""
    return importlib.import_module(f"{transformers().__name__}.{name}")
