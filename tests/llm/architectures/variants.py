"""Each architecture as transformers' settings, at two sets of sizes. The folder `rows` has a file a family.

A row has the model type, and the settings of the narrow model and of the wide one. NESTED names the outer
type of a text model that lies beside a vision tower.
"""

import importlib
from pathlib import Path

from tests.llm.architectures.sizes import COMMON, SIZES

ROWS = {
    name: row
    for path in sorted(Path(__file__).with_name("rows").glob("*.py"))
    for name, row in importlib.import_module(f"tests.llm.architectures.rows.{path.stem}").ROWS.items()
}
VARIANTS = {
    f"{name}, {size}": (model_type, COMMON | SIZES[size] | own)
    for name, (model_type, *settings) in ROWS.items()
    for size, own in zip(SIZES, settings, strict=True)
}
