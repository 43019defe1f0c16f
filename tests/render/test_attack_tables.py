import pytest
from victims import linear

import robench
from robench.render.attack import attack_tables
from robench.render.curves import robustness_curves


@pytest.fixture
def row():
    model, data = linear()
    return robench.attack(model, dataset=data, eps=0.01, attack="fgsm", store=False)[0]


def test_a_norm_without_a_display_name_goes_by_its_own(row):
    rows = [row.model_copy(update={"norm": "wasserstein"})]
    assert attack_tables(rows)[0].title.endswith("wasserstein")
    assert robustness_curves(rows).axes[0].get_xlabel() == "ε (wasserstein)"


def test_passes_are_counted_per_image(row):
    counts = {"forward_passes": 7 * row.samples, "backward_passes": 3 * row.samples}
    (table,) = attack_tables([row.model_copy(update=counts)])
    assert table.texts()[0][table.headers.index("Fwd+bwd per image")] == "7+3"
