"""Tables for a paper. They need booktabs, and no other package."""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby

from robench.progress import printable
from robench.render.table import Cell, Table

PREAMBLE = r"% Needs \usepackage{booktabs}"
SIZES = ((64, ""), (74, r"\small"), (80, r"\footnotesize"), (88, r"\scriptsize"), (math.inf, r"\tiny"))
"""How many characters fit across an article's text in each."""
LONGEST_LINE, PARAGRAPH = 44, r"p{0.33\linewidth}"
"""Longer text, such as a gate's reason, wraps."""

_SYMBOLS = (
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "–": "--", "—": "---"}
    | {"ε": r"$\varepsilon$", "∞": r"$\infty$", "×": r"$\times$", "±": r"$\pm$", "α": r"$\alpha$", "β": r"$\beta$"}
    | {"−": "$-$", "≥": r"$\geq$", "≤": r"$\leq$", "≈": r"$\approx$", "λ": r"$\lambda$", "Δ": r"$\Delta$"}
    | {letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$" for letter in "γδζηθκμνξπρστφχψω"}
)
_PLAIN_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_PLAIN_OTHERS = "ßøØłŁæÆœŒ‘’“”…°"


def latex(tables: Sequence[Table]) -> str:
    labels: list[str] = []
    for table in tables:
        label = "-".join(re.findall(r"[a-z0-9]+", table.title.replace("∞", "inf").lower())[:12]) or "robench"
        labels.append(f"{label}-{len(labels) + 1}" if label in labels else label)
    return f"{PREAMBLE}\n" + "\n".join(map(_float, tables, labels))


def _float(table: Table, label: str) -> str:
    from tabulate import tabulate

    rows = [[_cell(cell) for cell in row] for row in table.cells()]
    widths = [max(map(len, column)) for column in zip(table.headers, *table.texts(), strict=True)]
    aligned = [
        "r" if header in table.numeric else PARAGRAPH if width > LONGEST_LINE else "l"
        for header, width in zip(table.headers, widths, strict=True)
    ]
    # tabulate only lines the cells up. Its own booktabs format would escape them a second time.
    header, *body = tabulate(
        [[*map(_escaped, table.headers)], *rows], tablefmt="latex_raw", disable_numparse=True
    ).splitlines()[2:-2]
    width = sum(LONGEST_LINE * 2 // 3 if its > LONGEST_LINE else its + 2 for its in widths)
    size = next(size for most, size in SIZES if width <= most)
    lines = [
        *(r"\begin{table}[htbp]", r"\centering", rf"\caption{{{_escaped(table.title)}}}", rf"\label{{tab:{label}}}"),
        *([rf"{size}\setlength{{\tabcolsep}}{{0.45em}}"] if size else []),
        *(rf"\begin{{tabular}}{{{''.join(aligned)}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        *([rf"\par\smallskip{{\footnotesize {' '.join(map(_escaped, table.notes))}\par}}"] if table.notes else []),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _cell(cell: Cell) -> str:
    return rf"\textbf{{{_escaped(cell.text)}}}" if cell.best else _escaped(cell.text)


def _escaped(text: str) -> str:
    runs = groupby(unicodedata.normalize("NFC", printable(text)), _pdflatex_has)
    parts = ("".join(_SYMBOLS.get(char, char) for char in run) if has else _foreign("".join(run)) for has, run in runs)
    return re.sub(r'(?<![\\-])"(.*?)"', r"``\1''", "".join(parts)).replace(r"L$\infty$", r"$L_\infty$")


def _pdflatex_has(char: str) -> bool:
    letter, *accents = list(unicodedata.normalize("NFD", char))
    is_latin = letter.isascii() and ord(char) < 0x180 and all(accent in _PLAIN_ACCENTS for accent in accents)
    return is_latin or char in _SYMBOLS or char in _PLAIN_OTHERS


def _foreign(text: str) -> str:
    """XeLaTeX and LuaLaTeX set it as it is. pdfLaTeX would stop at it, and gets its code points instead."""
    return rf"\ifdefined\Umathchar {text}\else {''.join(f'{{[}}U+{ord(char):04X}{{]}}' for char in text)}\fi{{}}"
