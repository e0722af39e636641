"""Which card a program is being lowered for, and whether the kernel is known to compile for it."""

import importlib
import re
from typing import Any, NamedTuple

import jax

# For each jax release, the compute capabilities that tests/quant/gpu has compiled for. Where Mosaic GPU
# emits an instruction that a card lacks, LLVM ends the process, so no other card may be tried.
_FROM_TURING_ON = (75, 80, 86, 89, 90, 120)
COMPILES = {
    (0, 10, 2): (90,),
    (0, 11, 1): (75,),  # Colab's T4
    (0, 11, 2): _FROM_TURING_ON,
    (0, 12, 1): _FROM_TURING_ON,
}
# A card that is not in this machine is known only by its name.
_NAMES = {
    75: r"T4|RTX 20\d0",
    80: r"A[18]00|A30",
    86: r"A10G?|A40|RTX 30\d0|RTX A\d000",
    89: r"L4|L40S?|RTX 40\d0|Ada",
    90: r"G?H[128]00|H20",
    120: r"RTX 50\d0|RTX PRO",
}
_H100_MULTIPROCESSORS = 132


class Card(NamedTuple):
    name: str
    capability: int | None  # 90 for sm_90
    multiprocessors: int


# What lowering is for where there is no card and none is named, as in `jax.export`.
ANY_CARD = Card("any card", None, _H100_MULTIPROCESSORS)


def target(named: Any = None) -> Card:
    """The card that a mesh's abstract device names, or else the oldest in this machine."""
    present = [card for card in _present() if named is None or card.name == named.device_kind]
    if present:
        return min(present, key=lambda card: card.capability or 0)
    if named is None or named.device_kind == "cpu":
        return ANY_CARD
    matches = (sm for sm, names in _NAMES.items() if re.search(rf"\b({names})\b", named.device_kind))
    return Card(named.device_kind, next(matches, None), named.num_cores or _H100_MULTIPROCESSORS)


def capabilities(insist: bool) -> tuple[int, ...]:
    """What this jax compiles for. A later patch does as a known release, and with `insist` any later one."""
    release = jax.__version_info__[:3]
    earlier = [known for known in COMPILES if known <= release and (insist or known[:2] == release[:2])]
    return COMPILES[max(earlier)] if earlier else ()


def obstacle(card: Card, insist: bool) -> str | None:
    """Why the kernel cannot be used, if it cannot."""
    known = capabilities(insist)
    if not known:
        releases = ", ".join(".".join(map(str, release)) for release in COMPILES)
        hint = "; TLJAX_KERNEL=pallas tries it anyway" if capabilities(insist=True) else ""
        return f"the GPU kernel needs jax {releases} or a later patch of one, not {jax.__version__}{hint}"
    if card is not ANY_CARD and card.capability not in known:
        listed = ", ".join(f"sm_{sm}" for sm in known)
        return f"with jax {jax.__version__} the GPU kernel is known to compile for {listed}, not {card.name}"
    try:
        importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    except ImportError as error:
        return f"Mosaic GPU does not import ({error}); install tljax with its cuda12 or cuda13 extra"
    return None


def device_of(card: Card) -> Any:
    """One of this machine's devices that is such a card, or None."""
    return _present().get(card)


def _present() -> dict[Card, Any]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return {}
    return {
        Card(d.device_kind, int(d.compute_capability.replace(".", "")), d.core_count): d
        for d in reversed(devices)
    }
