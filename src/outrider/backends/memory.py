"""Refuses a model that cannot fit before any time is spent on it."""

from outrider.errors import InputError
from outrider.machine import format_size, memory_for_models


def require_memory(name: str, needed: int, precision: str, available: int | None = None) -> None:
    """Of the host's memory, unless what is `available` elsewhere is given."""
    available = memory_for_models() if available is None else available
    if needed > available:
        smaller = "" if precision == "int4" else "a lower --precision (int4 is the smallest), "
        raise InputError(
            f"{name} is too large for memory: at {precision} it needs at least {format_size(needed)}, and "
            f"{format_size(available)} is available. Try {smaller}a smaller model, or closing other programs."
        )


def host_room(weight_bytes: int, sharers: int) -> int:
    """Mapped weights count as available, since the system could drop them."""
    free = memory_for_models() // sharers
    return max(free - weight_bytes, free // 8)
