import pytest
from helpers import attack, robust
from linear import Linear, mid_grey


@pytest.mark.parametrize("norm", ["l1", "l0"])
@pytest.mark.usefixtures("short_recheck")
def test_sieve_breaks_the_same_images_as_on_the_cpu(norm):
    data = mid_grey(8)
    row, expected = (attack(Linear(), data, 1, "sieve", norm=norm, device=device) for device in (None, "cpu"))
    assert 0 < expected.robust_correct < expected.clean_correct
    assert (robust(row), row.verdict) == (robust(expected), "ok")
