"""The families of models. Each file here holds one, and a new file is found by itself. See family.py."""

import importlib
import pkgutil

from tljax.llm.families.family import Family
from tljax.llm.files.model_file import ModelFile, shown

FAMILIES: dict[str, Family] = {
    kind.architecture: kind()
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for kind in vars(importlib.import_module(module.name)).values()
    if isinstance(kind, type) and issubclass(kind, Family) and kind.architecture
}


def family_of(file: ModelFile) -> Family:
    if (architecture := file.setting("general.architecture", str)) not in FAMILIES:
        raise ValueError(
            f"{file.path}: the architecture {shown(architecture)} is not supported; "
            f"the supported ones are {', '.join(sorted(FAMILIES))}"
        )
    return FAMILIES[architecture]
