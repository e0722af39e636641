"""Quantizing a whole model into a GGUF file."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

from tljax.llm.compress import mixes
from tljax.llm.compress.calibration.run import calibrating, is_given, requested
from tljax.llm.compress.importance import importances, weighted
from tljax.llm.compress.sizing import Budget, parse_size
from tljax.llm.compress.writing import converted, write_model
from tljax.llm.data.fields import Columns
from tljax.llm.data.sources import Source
from tljax.llm.evaluation import Comparison
from tljax.llm.files import ModelFile, open_model
from tljax.llm.files.loading import read_config
from tljax.llm.files.model_file import FLOAT_DTYPES, OWN_YARN_BETAS
from tljax.llm.files.outputs import check_output

__all__ = ["quantize_file"]

DEFAULT_MIX = "Q4_K_M"


def quantize_file(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str = DEFAULT_MIX,
    progress: bool = False,
    *,
    calibrate: bool | Source = False,
    calibration_tokens: int | None = None,
    columns: Columns | None = None,
    encoding: str | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    size: int | str | None = None,
    tensor_types: Mapping[str, str] | None = None,
) -> Comparison | None:
    """Write the model `source` to the GGUF file `out` in the mix `type`, such as "Q4_K_M" or "F16".

    `source` is a checkpoint folder, a hub id, or a GGUF in F16, BF16, F32 or Q8_0. `out` appears only when it
    is whole. `progress` draws a bar on standard error. gpt-oss's MXFP4 experts are copied as they are.

    Args:
        calibrate: fit the weights to the model's outputs, on text that it writes itself for True, or on data
            that `data.read` takes, with its `columns` and `encoding`.
            The mixes below IQ3_S, except Q2_K, do so unless they have an `imatrix`. After a kill, the same
            call goes on from the last finished layer.
        calibration_tokens: the most tokens to fit on. The default is 8,192. Below 4.25 bits a weight it is
            16,384 to 32,768, and the rows' scales are distilled on half of them.
        imatrix: an importance matrix from llama-imatrix, which is faster than calibrating and less close.
        size: in place of `type`, the most bytes or a text such as "80MB". It calibrates, unless there is an
            `imatrix`.
        tensor_types: formats by regular expressions for tensor names, such as {"ffn_down": "Q6_K"}. Where
            a row does not fill a format's blocks, it falls back to another, as in llama-quantize.

    Returns:
        If it calibrated, the file beside the source on tokens that were not fitted.
    """
    mix, out, calibrates = mixes.find_mix(type), Path(os.path.expanduser(out)), is_given(calibrate)
    if size is not None and type != DEFAULT_MIX:
        raise ValueError("`size` chooses the types, so give either it or `type`")
    if imatrix is not None and calibrates:
        raise ValueError("`calibrate` measures all that `imatrix` holds, so give one of them")
    by_default = size is not None or (mix.needs_data and imatrix is None)
    request = requested(calibrate, calibration_tokens, columns, encoding, by_default)
    file = open_model(source)
    check_output(out, "model", [file.path, imatrix, calibrate])
    _check_source(file)
    config = read_config(file)
    warn_of_yarn_betas(file, out)
    mix = (
        mixes.with_imatrix(mix) if imatrix is not None else mixes.when_calibrated(mix) if calibrates else mix
    )
    usual = mixes.tensor_types(mix, file, config)
    by_hand = mixes.kept_types(file) | mixes.types_by_pattern(tensor_types or {}, file)
    copied = [name for name, type in by_hand.items() if type == file.tensors[name].type == "MXFP4"]
    budget = None if size is None else Budget(file, config, parse_size(size), by_hand)
    types = budget.smallest if budget else usual | by_hand
    importance = {} if imatrix is None else importances(imatrix, file, config, types)

    def write_rounded(types: Mapping[str, str], file_type: int, progress: bool) -> None:
        tensors = [
            weighted(tensor, types[name], importance[name])
            if name in importance and types[name] not in FLOAT_DTYPES and name not in copied
            else converted(tensor, types[name])
            for name, tensor in file.tensors.items()
        ]
        write_model(out, file, file_type, tensors, "quantizing" * progress)

    if request is None:
        write_rounded(types, mix.file_type, progress)
        return None
    if imatrix is None:
        request = request.to_fit(file, mixes.size_in(file, types) if size is None else parse_size(size))
    with calibrating(file, config, request, out, progress, with_costs=bool(budget)) as calibration:
        types = budget.spend(calibration.costs(budget.options)) if budget else types
        file_type = mixes.file_type_of(file, types) if budget else mix.file_type
        if imatrix is None:
            write_model(out, file, file_type, calibration.fit(types, copied))
        else:
            write_rounded(types, file_type, progress)
        return calibration.check(open_model(out))[0]


def warn_of_yarn_betas(file: ModelFile, out: Path) -> None:
    """In most architectures no key of a GGUF file makes llama.cpp apply them."""
    if OWN_YARN_BETAS in file.metadata:
        key = f"{file.metadata['general.architecture']}.rope.scaling.yarn_beta_"
        fast, slow = file.setting(key + "fast", float, 32.0), file.setting(key + "slow", float, 1.0)
        warnings.warn(
            f"llama.cpp does not read YaRN's betas from {out}: "
            f"run it with --yarn-beta-fast {fast:g} --yarn-beta-slow {slow:g}",
            stacklevel=3,
        )


def _check_source(file: ModelFile) -> None:
    kept = mixes.kept_types(file)
    packed = [t for name, t in file.tensors.items() if t.type not in FLOAT_DTYPES and name not in kept]
    for tensor in packed:
        if tensor.type != "Q8_0":
            raise ValueError(
                f"{file.path} is already quantized ({tensor.name} is {tensor.type}): "
                "start from the checkpoint, or from a GGUF in F16, BF16, F32 or Q8_0"
            )
    if packed:
        warnings.warn(
            f"{len(packed)} of the tensors in {file.path} are already Q8_0, so they are rounded twice: "
            "the checkpoint would give a slightly closer file",
            stacklevel=3,
        )
