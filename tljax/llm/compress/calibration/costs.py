"""An estimate of the KL that each type would add to the model, tensor by tensor."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tljax.llm.compress.calibration.gradients import Slopes
from tljax.llm.compress.calibration.objective import Evidence, hessian_of
from tljax.llm.files import Tensor
from tljax.llm.files.values import decoded, naming, stored_rows
from tljax.quant.quantizer import encode
from tljax.quant.quantizer.feedback import conditional_weights

_SAMPLED_ROWS = 48
_SAMPLED_EXPERTS = 4
# A head's rows make up for each other too, which leaves about this share of their cost.
_COUPLED, _COUPLED_SHARE = ("attn_q.weight", "attn_k.weight"), 0.5


def type_costs(tensor: Tensor, types: Sequence[str], slopes: Slopes) -> np.ndarray:
    """Squared rounding errors, times their rows' squared gradients and what their columns' inputs are worth.

    The result is twice the KL, summed over the tokens. Rows are sampled as often as they count.
    """
    stored, random = stored_rows(tensor), np.random.default_rng(0)
    by_row = np.nan_to_num(slopes.by_row.astype(np.float64), posinf=0)
    costs, total = np.zeros(len(types)), by_row.sum()
    if not total:
        return costs
    drawn = random.choice(len(stored), _SAMPLED_EXPERTS, p=by_row.sum(1) / total)
    for matrix, count in Counter(drawn.tolist()).items():
        rows = random.choice(by_row.shape[1], _SAMPLED_ROWS, p=by_row[matrix] / by_row[matrix].sum())
        w, columns = (
            decoded(stored[matrix, rows], tensor.type),
            _column_weights(slopes, matrix, tensor.shape[-1]),
        )
        with naming(tensor.name):
            errors = [np.square(decoded(encode(w, type), type) - w).mean(0) @ columns for type in types]
        costs += np.array(errors) * total * count / _SAMPLED_EXPERTS
    return costs * (_COUPLED_SHARE if tensor.name.endswith(_COUPLED) else 1)


def _column_weights(slopes: Slopes, matrix: int, k: int) -> np.ndarray:
    """Each column's mean squared input, times the share of its error that other columns cannot make up for.

    A token's input is paired with its own gradient: an attention sink has a huge one, and a small input.
    """
    if slopes.x is None:
        return np.full(k, 1 / k)
    by_token = np.nan_to_num(slopes.by_token.astype(np.float64), posinf=0)
    evidence = Evidence(slopes.x, by_token)
    evidence = evidence if slopes.experts is None else evidence.of_expert(slopes.experts, matrix)
    squares = sum(evidence.weights[part] @ np.square(slopes.x[own]) for part, own, _ in evidence.pieces())
    hessian = hessian_of(evidence._replace(weights=(evidence.weights > 0).astype(np.float32)))
    return squares / (evidence.weights.sum() or 1) * conditional_weights(hessian) / hessian.diagonal()
