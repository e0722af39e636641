"""Parquet files and Arrow tables."""

import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_BATCH = 256


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    try:
        pyarrow, parquet = map(importlib.import_module, ("pyarrow", "pyarrow.parquet"))
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"reading {path} needs the package pyarrow: install it, or tljax with its parquet extra"
        ) from error
    with path.open("rb") as stream:
        try:
            for batch in parquet.ParquetFile(stream).iter_batches(_BATCH):
                yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"{path} is damaged, or is not Parquet: {str(error).splitlines()[0]}") from None


def without_padding(value: Any) -> Any:
    """Arrow pads each object in a column with nulls for the others' keys, even a call's arguments."""
    if hasattr(value, "tolist"):  # from a Dataset that is formatted as arrays
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    return [without_padding(item) for item in value] if isinstance(value, list) else value
