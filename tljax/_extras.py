"""Imports of packages that only an extra installs."""

import importlib
from typing import Any


def require(module: str, extra: str = "llm") -> Any:
    """Import `module`, which comes with an extra, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs the package {error.name}: install tljax with its {extra} extra, "
            f"for example `pip install '.[{extra}]'` in the checkout"
        ) from error
