import random
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torchattacks
from linear import Linear, Misleading, Rounding, as_dataset, mid_grey, right, saved, worst_examples
from tiny import shrink_zoo
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import robench
from robench.attacks.base import Problem
from robench.attacks.criterion import Criterion
from robench.attacks.model import AttackModel
from robench.attacks.names import FULL_STRENGTH, parse_attacks
from robench.attacks.threats import L2, Dct, Linf
from robench.attacks.transfer.attack import ManyCopies
from robench.execution.chunk import Chunk
from robench.execution.runner import CHUNK_IMAGES
from robench.loading import group
from robench.render.transfer import transfer_tables
from robench.results.attack import AttackResult

X, Y = mid_grey()
DATA = as_dataset(X, Y)
EPS = 0.03
NETS = """
import linear
from torch import nn
def a(): return linear.Linear(1)
def b(): return linear.Linear(2)
def three(): return nn.Sequential(a(), nn.ConstantPad1d((0, 1), -9))
"""


def matrix(*models, **options):
    return robench.transfer_matrix(list(models), **{"dataset": DATA, "eps": EPS, "attack": "pgd", "steps": 8} | options)


def crafted(spec, models, threat, batch_size=None, images=24):
    (attack,) = parse_attacks([spec], full_strength=True)
    model, *others = (AttackModel(one, X[:8], batch_size) for one in models)
    torch.manual_seed(0)
    # 16-bit gradients would differ from the reference's in a few signs.
    with patch("torch.cpu._is_avx512_bf16_supported", return_value=False):
        return attack.run(Problem(model, threat, X[:images], Criterion(Y[:images]), model.exact(X), ensemble=others))


def curved():
    torch.manual_seed(1)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 2)).eval()


@pytest.fixture
def nets(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    return tmp_path / "nets.py"


@pytest.mark.parametrize("attack", ["pgd", "cw", "fgsm", "mi-fgsm", "torchattacks:BIM"])
def test_every_cell_is_the_closed_form(attack, monkeypatch):
    monkeypatch.setitem(CHUNK_IMAGES, "cpu", 90)
    models = [Linear(1), Linear(2), Linear(3)]
    cells = iter(matrix(*models, attack=attack, steps=None if attack == "fgsm" else 8))
    for source in models:
        for target in models:
            cell, clean = next(cells), right(target, X, Y)
            robust = int((clean & right(target, worst_examples(source, X, Y, EPS), Y)).sum())
            assert 0 < robust < clean.sum()
            assert (cell.clean_correct, cell.robust_correct) == (clean.sum(), robust)
            assert cell.success_rate == pytest.approx(1 - robust / int(clean.sum()))
            assert cell.success_rate_over_all == pytest.approx(1 - robust / len(X))
            assert (cell.white_box, cell.verdict) == (source is target, "ok")


def test_examples_are_at_full_strength_even_where_the_attack_fails_or_is_not_needed():
    model = Linear(1)
    assert not right(model, X, Y).all() and right(model, worst_examples(model, X, Y, EPS), Y).any()
    assert torch.allclose(crafted("pgd", [model], Linf(EPS), images=200), worst_examples(model, X, Y, EPS), atol=1e-6)


def test_an_attack_that_stops_early_is_refused_or_suspect():
    with pytest.raises(robench.InputError, match="barely adversarial"):
        matrix(Linear(), attack="sieve")
    (cell,) = matrix(Linear(), attack="torchattacks:APGD", samples=40)
    assert cell.verdict == "suspect" and "not at full strength" in cell.findings[0]


@pytest.mark.parametrize(("spec", "peer"), [("pgd:random_start=false", "BIM"), ("mi-fgsm", "MIFGSM")])
def test_the_steps_are_those_of_torchattacks(spec, peer):
    model = curved()
    theirs = getattr(torchattacks, peer)(model, eps=0.1, alpha=0.025, steps=10)(X[:24], Y[:24])
    assert torch.isclose(crafted(f"{spec}:steps=10", [model], Linf(0.1)), theirs, atol=1e-5).float().mean() > 0.995


def test_translation_invariance_follows_the_blurred_gradient():
    from scipy.ndimage import gaussian_filter

    model = Linear(1)
    blurred = gaussian_filter(model.weight.detach().view(3, 8, 8), 3**-0.5, mode="constant", radius=1, axes=(1, 2))
    expected = X[:24] - EPS * (2 * Y[:24].view(-1, 1, 1, 1) - 1) * torch.from_numpy(blurred).sign()
    assert torch.allclose(crafted("ti-fgsm", [model], Linf(EPS)), expected, atol=1e-6)


@pytest.mark.parametrize("threat", [Linf(0.1), L2(0.5), Dct(0.003)])
def test_input_diversity_changes_the_examples_but_the_batch_size_does_not(threat):
    whole, in_fives = (crafted("mi-di-ti-fgsm:steps=4", [curved()], threat, size) for size in (24, 5))
    assert torch.isclose(whole, in_fives, atol=1e-4).float().mean() > 0.995
    assert threat.contains(whole, X[:24]).all() and (threat.distance(whole, X[:24]) > 0.9 * threat.eps).all()
    diverse, plain = (
        crafted(spec, [curved()], threat) for spec in ("di-fgsm:steps=4", "pgd:steps=4:random_start=false")
    )
    assert not torch.allclose(diverse, plain, atol=1e-3)


def test_an_ensemble_weighs_its_members_alike_whatever_their_scale():
    first, loud, target, mean = Linear(1), Linear(2), Linear(3), Linear()
    loud.weight.data *= 8
    mean.weight.data = sum(model.weight.data / model.weight.data.abs().sum() for model in (first, loud))
    assert torch.allclose(
        crafted("pgd", [first, loud], Linf(EPS)), worst_examples(mean, X[:24], Y[:24], EPS), atol=1e-6
    )
    *_, member, outsider = matrix(sources=[first, loud], targets=[first, target], ensemble=True)
    assert (outsider.source, member.white_box, outsider.white_box) == ("Linear (1) + Linear (2)", True, False)


def test_each_source_is_attacked_once_and_the_passes_add_up():
    short, long = (matrix(Linear(1), Linear(2), Linear(3), steps=steps) for steps in (8, 9))
    assert sum(cell.backward_passes for cell in long) - sum(cell.backward_passes for cell in short) == 3 * len(X)


@pytest.mark.parametrize("is_a_source", [True, False])
def test_a_transfer_that_beats_white_box_is_a_sign_of_masking(is_a_source):
    honest, masked = Linear(1), Misleading(2)
    cells = matrix(sources=[honest, masked][: 1 + is_a_source], targets=[honest, masked])
    assert (cells[0].verdict, cells[0].beats_white_box) == ("ok", False)
    assert (cells[1].verdict, cells[1].beats_white_box, cells[1].suspects) == ("suspect", True, ["Misleading"])
    assert "gradient masking" in cells[1].findings[-1]


def test_the_default_costs_at_most_five_times_pgd_and_works_on_an_ensemble():
    models = [Linear(1), Linear(2)]
    default, pgd = (
        robench.transfer_matrix(models, dataset=DATA, eps=EPS, ensemble=True, samples=60, **given)
        for given in ({}, {"attack": "pgd"})
    )
    assert sum(cell.backward_passes for cell in default) <= 5 * sum(cell.backward_passes for cell in pgd)
    assert default[0].repeat["attack"] == ["affine"] and {cell.verdict for cell in default} == {"ok"}
    assert default[0].success_rate > default[2].success_rate > 0


def test_the_default_shows_masking():
    cells = matrix(Linear(1), Misleading(2), attack="affine", steps=4)
    assert [cell.beats_white_box for cell in cells] == [False, True, False, False]


def test_an_honest_model_is_not_accused_because_its_own_transformed_examples_are_weak(monkeypatch):
    """Through a flip, the mirror image of a model gives its worst examples, and the model itself does not."""
    monkeypatch.setitem(FULL_STRENGTH, "bsr", ManyCopies(copies=1, transformation=lambda x, *_: x.flip(3)))
    model, mirrored = Linear(1), Linear(1)
    mirrored.weight.data = mirrored.weight.data.view(3, 8, 8).flip(2).flatten()
    own, transferred = matrix(sources=[model, mirrored], targets=[model], attack="bsr")
    assert own.robust_correct > transferred.robust_correct + 20
    assert (transferred.beats_white_box, transferred.verdict) == (False, "ok")


def test_only_the_demonstration_has_a_larger_eps():
    shrink_zoo("tiny-cnn", "tiny-resnet", "tiny-resnet-at")
    quick = {"attack": "fgsm", "samples": 10}
    assert {(cell.dataset, cell.eps) for cell in robench.transfer_matrix(**quick)} == {("digits", 32 / 255)}
    assert robench.transfer_matrix("tiny-cnn", **quick)[0].eps == 8 / 255


def test_an_honest_target_that_is_no_source_is_not_accused():
    (cell,) = matrix(sources=[Linear(1)], targets=[Linear(2)])
    assert cell.success_rate > 0 and cell.verdict == "ok"


def test_a_source_without_gradients_gets_bpda_and_is_suspect():
    own, transferred = matrix(sources=[Rounding(1)], targets=[Linear(1), Linear(2)])
    assert own.robust_correct == right(Linear(1), worst_examples(Linear(1), X, Y, EPS), Y).sum()
    assert (transferred.verdict, transferred.suspects) == ("suspect", ["Rounding"])


def test_models_of_other_sizes_meet_in_one_pixel_space(tmp_path, monkeypatch):
    (tmp_path / "sizes.py").write_text(
        "import linear\ndef f(): return linear.Linear(1)\ndef g(): return linear.Linear(2, (3, 16, 16))"
    )
    data = saved(tmp_path, X, Y)
    robench.add_model("small", f"{tmp_path}/sizes.py:f", dataset=data)
    robench.add_model("large", f"{tmp_path}/sizes.py:g", dataset=data, image_size=16)
    monkeypatch.setattr(group, "KEPT_BYTES", 0)
    cells = {(cell.source, cell.model): cell for cell in robench.transfer_matrix(eps=EPS, attack="pgd")}
    large = nn.Sequential(nn.Upsample(16, mode="bilinear"), Linear(2, (3, 16, 16)))
    robust = right(large, X, Y) & right(large, worst_examples(Linear(1), X, Y, EPS), Y)
    assert len(cells) == 4 and {cell.pixel_space for cell in cells.values()} == {(3, 8, 8)}
    assert cells["small", "large"].robust_correct == robust.sum()


def test_large_models_and_their_copies_are_in_memory_one_at_a_time(monkeypatch):
    stores, counts = {}, []

    class Watched(nn.Linear):
        def __init__(self, seed):
            super().__init__(192, 2)
            self.seed = seed

        def forward(self, x):
            stores[StorageWeakRef(self.weight.untyped_storage())] = self.seed
            counts.append(len({seed for store, seed in stores.items() if not store.expired()}))
            return super().forward(x.flatten(1)).exp()

    monkeypatch.setattr(group, "KEPT_BYTES", 0)
    assert len(matrix(*(partial(Watched, seed) for seed in range(3)), steps=1, allow_low_accuracy=True)) == 9
    assert max(counts) == 1


def test_the_caller_sees_no_change_and_the_record_repeats_the_run(nets, tmp_path, capsys):
    model = Linear(1).train()
    states = torch.get_rng_state(), random.getstate()
    matrix(model, Linear(2), attack="di-fgsm")
    assert model.training and model.weight.grad is None and capsys.readouterr() == ("", "")
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    first = matrix(f"{nets}:a", f"{nets}:b", dataset=saved(tmp_path, X, Y), attack="di-fgsm", samples=50, seed=3)
    assert [cell.robust_bits for cell in robench.transfer_matrix(**first[0].repeat)] == [c.robust_bits for c in first]


def test_the_command(cli, nets, tmp_path):
    common = "transfer-matrix", "--models", f"{nets}:a,{nets}:b", "--dataset", saved(tmp_path, X, Y), "--steps", 8
    common += "--attack", "pgd"
    rows = cli(*common, "--eps", "0,0.03", "--format", "json", "--plot", tmp_path / "map.svg").rows
    assert len(rows) == 8 and rows[0].keys() > {*AttackResult.model_fields, "source"}
    assert all((row["robust_correct"] == row["clean_correct"]) == (row["eps"] == 0) for row in rows)
    assert "<svg" in (tmp_path / "map.svg").read_text()
    own, there, back, _ = (row["success_rate"] for row in rows if row["eps"])
    lines = [line.split() for line in cli(*common, "--eps", 0.03, "--metric", "success").out.splitlines()]
    assert lines[4][1:] == [f"*{own:.1%}", f"{there:.1%}", f"{there:.1%}"]
    assert lines[6] == ["(mean)", f"{back:.1%}", f"{there:.1%}", f"{(there + back) / 2:.1%}"]


def test_numpy_integers_are_stored_and_an_option_of_attack_alone_is_not_ignored():
    assert matrix(Linear(1), seed=np.int64(3), batch_size=np.int64(50))[0].repeat["seed"] == 3
    with pytest.raises(robench.InputError, match="restarts"):
        matrix(Linear(1), restarts=5)


def test_a_mean_over_a_suspect_source_is_marked_and_an_ensemble_is_named_once():
    (table,) = transfer_tables(matrix(sources=[Linear(1), Rounding()], targets=Linear(2), ensemble=True))
    assert [row[0] for row in table.texts()[3:]] == ["(ensemble)", "(mean)"]
    assert [row[-1].startswith("?") for row in table.texts()[1:]] == [False, True, True, True]


def test_a_bare_matrix_does_not_take_a_last_checkpoint_for_another_model(cli, tmp_path):
    data = saved(tmp_path, X, Y)
    for seed, name in enumerate("ab"):
        robench.train("wrn-10-1", data, name=name, epochs=1, seed=seed, validation_steps=1)
    rows = cli("transfer-matrix", "--attack", "fgsm", "--allow-low-accuracy", "--format", "json").rows
    assert [row["model"] for row in rows] == ["a", "b", "a", "b"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--models {nets}:a,{nets}:three", "different classes"),
        ("--models {nets}:a --ensemble", "two sources"),
        ("--models {nets}:a,{nets}:b --ensemble --attack torchattacks:PGD", "one model at a time"),
        ("--models {nets}:a --metric rate", "unknown metric"),
        ("--models {nets}:a --eps 8", "8/255"),
        ("--models {nets}:a --attack mifgsm", "mi-fgsm"),
        ("", "fewer than two"),
    ],
)
def test_mistakes_are_named_before_any_attack(cli, nets, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.setattr(Chunk, "run", None)
    ran = cli("transfer-matrix", "--dataset", saved(tmp_path, X, Y), *arguments.format(nets=nets).split())
    assert ran.status == 2 and cause in ran.err
