import pytest
import torch
from helpers import attack, robust, with_margins
from linear import Linear


@pytest.mark.parametrize("norm", ["l1", "l0"])
def test_sieve_breaks_the_images_that_it_can(norm, short_recheck):
    data = with_margins(torch.tensor([0.1, 0.2, 2.5, 3]))
    row = attack(Linear(), data, 1, "sieve", norm=norm)
    assert (robust(row), row.verdict) == ([False, False, True, True], "ok")
