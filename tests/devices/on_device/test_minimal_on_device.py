import pytest
from helpers import Convolution, attack, with_margins
from linear import Linear
from torch import linspace


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l1", float("inf"))])
def test_the_radii_are_exact_where_tf32_would_blur_them(norm, dual):
    margins = linspace(0.1, 0.2, 4)
    row = attack(Convolution(), with_margins(margins), 0.01, attack="minimal", norm=norm)
    radii = margins / (2 * Linear().weight.detach().norm(dual))
    assert list(row.minimal_radii) == pytest.approx(radii.tolist(), rel=0.01)
