"""What the commands have in common because they share one pipeline."""

import pytest
import torch
from linear import Linear, as_dataset, mid_grey, right, saved, worst_examples

import robench
from robench.attacks.threats import NORMS, Linf
from robench.evaluation.config import parse_options
from robench.evaluation.measurement import measure, pixels, scores
from robench.evaluation.task import EvalTask
from robench.execution.runner import CHUNK_IMAGES
from robench.loading.model_and_data import load_model_and_data
from robench.render.attack import attack_tables

X, Y = mid_grey()
DATA = as_dataset(X, Y)


def test_columns_are_in_the_order_of_the_images_whatever_the_chunks(monkeypatch):
    monkeypatch.setitem(CHUNK_IMAGES, "cpu", 37)
    model = Linear(1)
    config, executor, _ = parse_options("pgd", 0.03, {}, full_strength=True)
    with executor, EvalTask(load_model_and_data(model, dataset=DATA), config).started(executor) as run:
        columns = measure(run, *config.pairs[0], [pixels, scores]).columns
    expected = worst_examples(model, X, Y, 0.03)
    assert torch.allclose(columns["example"], expected, atol=1e-6)
    assert torch.equal(columns["correct"] == 1, right(model, expected, Y))
    assert torch.equal(columns["prediction"], model(expected).argmax(1))


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "mi-fgsm"])
def test_attack_and_the_white_box_cell_of_a_transfer_matrix_agree(attack):
    (row,) = robench.attack(Linear(1), dataset=DATA, eps=0.03, attack=attack)
    (cell,) = robench.transfer_matrix(Linear(1), dataset=DATA, eps=0.03, attack=attack)
    robust = right(Linear(1), X, Y) & right(Linear(1), worst_examples(Linear(1), X, Y, 0.03), Y)
    assert (row.robust_bits, row.threat, row.weak) == (cell.robust_bits, cell.threat, True)
    assert row.robust_correct == robust.sum()


class Brighter(Linf):
    """Pixels may only rise."""

    norm = "brighter"

    def distance(self, x, x_clean):
        return super().distance(x, x_clean).masked_fill((x < x_clean - 1e-6).flatten(1).any(1), torch.inf)

    def project_within(self, x, x_clean, radius):
        return super().project_within(x, x_clean, radius).maximum(x_clean)


def test_a_new_threat_model_needs_only_its_class_to_be_gated_ranked_and_shown(monkeypatch, tmp_path):
    monkeypatch.setitem(NORMS, "brighter", Brighter)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("import linear\ndef build(): return linear.Linear(1)")
    (tmp_path / "suite.yaml").write_text(
        f"models: net.py:build\ndata: {saved(tmp_path, X, Y)}\nattacks: pgd\n"
        "threats: [{norm: brighter, eps: 0.03}, {eps: 0.03}]\ngates: {baseline: base.json}"
    )
    robench.run("suite.yaml", update_baselines=True)
    result = robench.run("suite.yaml")
    brighter, linf = result.results
    worst = worst_examples(Linear(1), X, Y, 0.03).maximum(X)
    assert brighter.robust_correct == (right(Linear(1), X, Y) & right(Linear(1), worst, Y)).sum() > linf.robust_correct
    assert result.passed and [gate.reference for gate in result.gates] == [
        row.robust_accuracy for row in result.results
    ]
    assert {entry.threat for entry in robench.leaderboard()} == {"brighter 0.03", "linf 0.03"}
    assert "brighter" in attack_tables([brighter])[0].title
