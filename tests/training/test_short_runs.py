"""Recipes learn on small data sets and in short runs, on any network, and obey what the user sets."""

import pytest
import torch
from torch import nn

import robench
from robench.errors import InputError
from robench.loading.registered import load_registered
from robench.studies.location import BUILT_IN
from robench.studies.plan import StudyPlan
from robench.training.adapt import adaptations
from robench.training.plan import make_plan, recipe_of
from robench.training.recipe import load_recipe, recipe_names

NETWORKS = """
import torch
from torch import nn


def deep(task):
    hidden = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, task.classes))


def one_layer(task):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, task.classes))


def no_biases(task):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32, bias=False), nn.ReLU(), nn.Linear(32, 10, bias=False))


def frozen(task):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, task.classes))


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3), nn.Linear(2, 2)

    def forward(self, x):
        return self.second(self.first(x).relu()).view(len(x), -1)


def with_view(task):
    return nn.Sequential(Body(), nn.Linear(64, task.classes))
"""
SMALL = {"image_size": 8, "channels": 1, "steps": 2, "validation_steps": 3, "precision": "float32", "device": "cpu"}


@pytest.fixture
def nets(tmp_path):
    (tmp_path / "nets.py").write_text(NETWORKS)
    return tmp_path / "nets.py"


def changes(recipe, images, network=None, **settings):
    return adaptations(load_recipe(recipe, settings), images, lambda: network or nn.BatchNorm1d(1))


def test_adversarial_recipes_beat_standard_training_without_batch_norm(nets):
    def last_epoch(recipe, epochs=8):
        return robench.train(f"{nets}:deep", "digits", recipe, name=recipe, epochs=epochs, eps=0.1, **SMALL).history[-1]

    standard = last_epoch("standard")
    for epoch in (last_epoch("trades"), last_epoch("free-at", epochs=2), last_epoch("quick")):
        assert epoch.clean_accuracy > 0.8 and epoch.robust_accuracy > standard.robust_accuracy + 0.1


@pytest.mark.parametrize("network", ["one_layer", "no_biases", "frozen", "with_view"])
def test_quick_trains_any_network(nets, network):
    result = robench.train(f"{nets}:{network}", "digits", "quick", name="m", epochs=2, awp=0.001, **SMALL)
    (attacked,) = robench.attack("m", eps=0.01, attack="fgsm", samples=50)
    assert result.clean_accuracy > 0.7 and attacked.robust_accuracy > 0.5


def test_batch_norm_has_the_statistics_of_the_final_weights():
    robench.train("wrn-10-1", "digits", name="m", epochs=2, samples=64, batch_size=64, lr=0.05, **SMALL)
    card, model, _ = load_registered("m-last")
    x = make_plan("m", "wrn-10-1", "digits", load_recipe(recipe_of(card)), samples=64).train.read(slice(None))
    mean = model.network.conv1(model.prepare(x)).mean((0, 2, 3))
    torch.testing.assert_close(model.network.block1.layer[0].bn1.running_mean, mean)


def test_a_short_run_is_adapted_to_its_network():
    shared = {"batch_size": 32, "schedule": "linear", "warmup": 0.2, "eps_warmup": 0.3, "shift": 1 / 16}
    assert changes("trades", 1300, epochs=8) == shared | {"clip_norm": 1}
    assert changes("trades", 1300, nn.Linear(1, 1), epochs=8) == shared | {"optimizer": "adam", "lr": 0.001}
    late = changes("pgd-at-awp", 1300, fsr=0.01)
    assert (late["awp_start"], late["fsr_warmup"], late["shift"], "batch_size" in late) == (0.5, 200, 1 / 16, False)


def test_long_runs_on_full_data_sets_are_not_adapted():
    for recipe in recipe_names():
        assert changes(recipe, 49_000, nn.Linear(1, 1)) == {}
    assert changes("sf-paper", 6551) == {}  # Flowers102


@pytest.mark.parametrize("study", ["fsr", "sf-cnn"])
def test_the_papers_studies_are_never_adapted(study):
    assert not any(model.recipe.adapt for model in StudyPlan(BUILT_IN[study], "paper").models)


def test_what_the_user_sets_is_obeyed(tmp_path):
    own = {"batch_size": 128, "lr": 0.1, "milestones": [0.5], "warmup": 0, "eps_warmup": 0, "shift": 0.125}
    assert changes("trades", 1300, nn.Linear(1, 1), epochs=8, **own) == {"clip_norm": 1}
    (tmp_path / "mine.yaml").write_text("base: trades\nbatch_size: 128\nepochs: 8\n")
    assert {"batch_size", "warmup"} & changes(tmp_path / "mine.yaml", 1300, adapt=True).keys() == {"warmup"}
    assert changes(tmp_path / "mine.yaml", 1300, adapt="batch_size") == {"batch_size": 32}
    assert changes("trades", 1300, adapt="false") == changes({"method": "trades"}, 1300) == {}
    with pytest.raises(InputError, match=r"adapt: should be 'batch_size'"):
        load_recipe("trades", {"adapt": "epochs"})


def test_a_recipe_survives_being_passed_on_as_its_values():
    recipe = load_recipe("trades", {"warmup": 0})
    assert load_recipe(recipe.model_dump()) == recipe and "shift" in recipe.adapt


def test_another_optimiser_brings_its_own_rate():
    assert load_recipe("trades", {"optimizer": "Adam"}).lr == 0.001
    assert load_recipe("n-fgsm", {"optimizer": "sgd"}).lr == 0.2
    assert load_recipe({"base": "trades", "lr": 0.01}, {"optimizer": "adam"}).lr == 0.01


def test_the_run_says_what_it_adapted_and_its_card_repeats_it(cli, nets):
    flags = ["--image-size", 8, "--set", "channels=1", "--epochs", 1, "--steps", 1, "--samples", 200, "--name", "m"]
    ran = cli("train", "--arch", f"{nets}:one_layer", "--recipe", "pgd-at", *flags)
    assert "Adapted to a short run: batch_size=32, optimizer=adam" in ran.err
    card = load_registered("m")[0]
    again = make_plan("m", card.architecture, "digits", load_recipe(recipe_of(card)), samples=200).card
    assert (card.recipe["lr"], again.recipe, again.run) == (0.001, card.recipe, card.run)
