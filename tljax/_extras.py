"""Imports of packages that only an extra installs."""

import importlib
from typing import Any


def require(module: str) -> Any:
    """Import `module`, which comes with the `llm` extra, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs the package {error.name}: install tljax with its llm extra, "
            "for example `pip install '.[llm]'` in the checkout"
        ) from error
