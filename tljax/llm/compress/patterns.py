"""Types that a user gives to tensors by name."""

import fnmatch
import re
from collections.abc import Mapping

from tljax.llm.compress.mixes import is_quantizable
from tljax.llm.files import ModelFile
from tljax.llm.files.values import naming
from tljax.llm.model.hooks import listed
from tljax.quant.formats import lookup
from tljax.quant.quantizer import WRITABLE


def types_by_pattern(patterns: Mapping[str, str], file: ModelFile) -> dict[str, str]:
    """As in llama-quantize, a pattern may match anywhere in a name, and the first that does so decides."""
    matrices = [name for name, tensor in file.tensors.items() if is_quantizable(tensor)]
    types: dict[str, str] = {}
    for pattern, type in patterns.items():
        if str(type).upper() not in WRITABLE:
            raise ValueError(f"{pattern}={type}: a tensor's type is one of {', '.join(WRITABLE)}")
        if not (names := list(filter(_compiled(pattern).search, matrices))):
            raise ValueError(
                f"the pattern {pattern!r} matches no matrix; the matrices are {listed(matrices)}"
            )
        for name in names:
            with naming(name):
                lookup(types.setdefault(name, type.upper())).row_bytes(file.tensors[name].shape[-1])
    return types


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error:  # Such as *ffn_down*, which can only be meant as a shell's pattern.
        return re.compile(fnmatch.translate(pattern))
