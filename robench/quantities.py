"""Numbers and lists as people type them."""

import math
from collections.abc import Iterable
from typing import Any

from robench.errors import InputError


def parse_number(value: str | float, what: str) -> float:
    """Reads 0.03, 3e-2 or 8/255."""
    top, slash, bottom = str(value).partition("/")
    try:
        number = float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{what} must be a number such as 0.03 or 8/255, not {value!r}")
    return number


def parse_share(value: str | float, what: str) -> float:
    """Reads 45% or 0.45. A bare 45 is refused, since then a bare 1 could mean either."""
    text = str(value).strip()
    share = parse_number(text.removesuffix("%"), what) / (100 if text.endswith("%") else 1)
    if 1 < share <= 100 and not text.endswith("%"):
        raise InputError(f"{what} {text} is ambiguous: write {text}% or {share / 100:g}")
    if not 0 <= share <= 1:
        raise InputError(f"{what} must lie between 0% and 100%, not {text}")
    return round(share, 12)


def listed(value: Any) -> list[Any]:
    """One value, a list of values, or text with commas, as a flat list."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    # A Sequential model iterates over its layers, but it is one value.
    single = callable(value) or not getattr(value, "ndim", 1)
    if isinstance(value, Iterable) and not single:
        return [part for item in value for part in listed(item)]
    return [] if value is None else [value]


def require_positive(**counts: float | None) -> None:
    for name, count in counts.items():
        if count is not None and not count > 0:
            raise InputError(f"--{name.replace('_', '-')} must be greater than 0, not {count}")


def format_eps(eps: float) -> str:
    """8/255 where that is what it is, else the decimal."""
    steps = eps * 255
    whole = abs(steps - round(steps)) < 1e-9
    return f"{round(steps)}/255" if whole and round(eps, 4) != eps else f"{eps:g}"
