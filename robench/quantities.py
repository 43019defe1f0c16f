"""Numbers and lists as people type them."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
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


def parse_tolerance(value: str | float) -> float:
    """A drop in accuracy. A bare 0.5 may mean half a point, and to read it as 50 points would turn a gate off."""
    text = str(value).strip()
    if "%" not in text and "/" not in text and (number := parse_number(text, "the tolerance")) >= 0.1:
        raise InputError(
            f"the tolerance {text} is ambiguous: write it with %, where {number:g}% is {points(number / 100)}"
        )
    if (share := parse_share(text, "the tolerance")) == 1:
        raise InputError(f"with a tolerance of {text} the gate could never fail")
    return share


def points(share: float) -> str:
    """A difference between accuracies."""
    number = f"{share * 100:g}"
    return "1 point" if number == "1" else f"{number} points"


def listed(value: Any) -> list[Any]:
    """One value, a list of values, or text with commas, as a flat list."""
    if isinstance(value, str):
        # The commas of an argument such as widths=(16,32) do not separate values.
        return [part.strip() for part in re.findall(r"(?:=[(\[][^=]*?[)\]](?=[,:]|$)|[^,])+", value) if part.strip()]
    # A Sequential model iterates over its layers, but it is one value.
    single = callable(value) or not getattr(value, "ndim", 1)
    if isinstance(value, Iterable) and not single:
        return [part for item in value for part in listed(item)]
    return [] if value is None else [value]


def require_positive(**counts: float | None) -> None:
    for name, count in counts.items():
        if count is not None and not count > 0:
            raise InputError(f"--{name.replace('_', '-')} must be greater than 0, not {count}")


def whole_number(value: Any, name: str) -> int:
    """Python's own integer, which a record can store, from NumPy's, torch's or text."""
    with suppress(TypeError, ValueError, OverflowError):
        if int(value) == value or isinstance(value, str):
            return int(value)
    raise InputError(f"--{name} must be a whole number, not {value!r}")


def positive_count(value: Any, name: str) -> int:
    count = whole_number(value, name)
    require_positive(**{name: count})
    return count


def format_eps(eps: float) -> str:
    """8/255 or 0.5/255 where that is what it is, unless the decimal is short."""
    steps = round(eps * 255, 4)
    return f"{steps:g}/255" if math.isclose(steps, eps * 255, rel_tol=1e-9) and round(eps, 8) != eps else f"{eps:g}"
