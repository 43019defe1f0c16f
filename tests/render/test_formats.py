import numpy as np

from robench.quantities import format_eps
from robench.render.formats import render
from robench.render.table import Table


def test_latex_has_columns_without_rows_and_only_ascii():
    text = render([], [Table("≥ 45%, λ and σ", ["a", "b"], [])], "latex")
    assert r"\begin{tabular}{ll}" in text and r"$\geq$ 45\%, $\lambda$ and $\sigma$" in text


def test_radii_are_printed_as_they_are_typed():
    radii = {"8/255": 8 / 255, "0.5/255": 0.5 / 255, "0.25/255": 0.25 / 255, "0.031": 0.031, "0.2": 0.2, "0": 0.0}
    radii |= {"3": 3.0, "1e-13": 1e-13, "0.333333": np.float32(1 / 3).item(), "0.0002": 0.0002}
    assert [format_eps(eps) for eps in radii.values()] == list(radii)
