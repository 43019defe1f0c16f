"""Cards, the store, the zoo and `robench models`."""

import errno
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torchscript
from safetensors.torch import save_file
from tiny import shrink_zoo
from toys import load_images

import robench
from robench.errors import InputError
from robench.loading.model_and_data import load_model_and_data
from robench.loading.registered import choose_entry, load_registered
from robench.models.architectures import ARCHITECTURES, check_architecture
from robench.registry import Card, store
from robench.training.plan import recipe_of
from robench.training.recipe import load_recipe

NETS = """
import torch
from torch import nn

def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

def forgetful():
    network = linear()
    network.offset = torch.tensor(__import__("random").SystemRandom().random())
    network.register_forward_hook(lambda module, _, scores: scores + 100 * module.offset)
    return network
"""

FORMAT_1 = """\
format: 1
name: old
architecture: wrn-10-1
dataset: digits
size: [8, 8]
channels: 1
classes: [a, 'no', '10']
recipe: {method: pgd, eps: 8/255}
seed: 3
clean_accuracy: 0.5
samples: 10
"""


def card(name="m", dataset="digits", **more):
    return Card(name=name, architecture="wrn-10-1", dataset=dataset, size=(8, 8), channels=1, classes=10, **more)


def stored(name="m"):
    return store.read_weights(store.entries_named(name)[0])[1]


def files(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def fitted(tmp_path):
    """A least-squares classifier of the digits as a factory and a checkpoint, and its accuracy."""
    train, test = load_images("digits", split="train"), load_images("digits")
    x = (train.read(slice(None)).flatten(1).numpy() - 0.3) / 0.4
    weight = np.linalg.lstsq(np.c_[x, np.ones(len(x))], np.eye(10)[train.labels], rcond=1e-2)[0].astype(np.float32)
    state = {"1.weight": torch.tensor(weight[:64].T.copy()), "1.bias": torch.tensor(weight[64])}
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, tmp_path / "best.pth")
    (tmp_path / "nets.py").write_text(NETS)
    scores = (test.read(slice(None)).flatten(1) - 0.3) / 0.4 @ state["1.weight"].T + state["1.bias"]
    source = {"weights": tmp_path / "best.pth", "mean": 0.3, "std": 0.4, "dataset": "digits"}
    return f"{tmp_path / 'nets.py'}:linear", source, (scores.argmax(1) == test.labels).sum().item() / len(test)


def test_add_list_show_remove(cli, fitted, home):
    model, source, accuracy = fitted
    flags = ["--model", model, *(part for key, value in source.items() for part in (f"--{key}", value))]
    (added,) = cli("models", "add", "mine", *flags, "--format", "json").rows
    assert (added["clean_accuracy"], added["samples"], added["mean"], added["size"]) == (accuracy, 359, [0.3], [8, 8])
    again = cli("models", "add", "mine", *flags)
    assert again.status == 2 and "--replace" in again.err
    assert cli("models", "list", "--format", "json").rows[0] == added
    assert f"{accuracy:.2%} of 359 images" in cli("models", "show", "mine").out

    source["weights"].unlink()  # the registry has its own copy
    loaded = load_model_and_data("mine")
    assert (loaded.classifier(loaded.images.read(slice(None))).argmax(1) == loaded.images.labels).sum() == round(
        accuracy * 359
    )
    assert cli("models", "remove", "mine").status == 0 and not (home / "models/mine").exists()
    assert "unknown model 'mine'" in cli("models", "show", "mine").err


def test_add_refuses_what_does_not_work_or_cannot_be_rebuilt(fitted):
    model, source, _ = fitted
    with pytest.raises(InputError, match="chance"):
        robench.add_model("m", model, dataset="digits")
    with pytest.raises(InputError, match="other scores"):
        robench.add_model("m", model.replace(":linear", ":forgetful"), **source)
    with pytest.raises(InputError, match="in memory"):
        robench.add_model("m", load_model_and_data(model, **source).classifier, dataset="digits")
    assert "m" not in store.names()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_add_keeps_a_whole_model_file_and_the_options_of_its_data(fitted, tmp_path):
    model, source, accuracy = fitted
    torchscript.script(load_model_and_data(model, **source).classifier.network).save(tmp_path / "net.pt")
    test = load_images("digits")
    np.savez(tmp_path / "set.npz", x=test.read(slice(None)).numpy(), y=test.labels.numpy() + 1)
    robench.add_model("m", tmp_path / "net.pt", mean=0.3, std=0.4, dataset=tmp_path / "set.npz", class_map="1-based")
    (tmp_path / "net.pt").unlink()
    assert torch.equal(load_model_and_data("m").images.labels, test.labels)
    assert robench.add_model("copy", "m").clean_accuracy == accuracy


def test_add_takes_weights_for_a_built_in_architecture(tmp_path):
    trained = robench.train("wrn-10-1", name="m", image_size=8, epochs=1, lr=0.01, shift=0, batch_size=32)
    old, classifier, _ = load_registered("m")
    save_file(classifier.network.state_dict(), tmp_path / "w.safetensors")
    new = robench.add_model("n", arch="wrn-10-1", weights=tmp_path / "w.safetensors", mean=old.mean, std=old.std)
    assert (new.clean_accuracy, new.checksum) == (trained.clean_accuracy, old.checksum)


def test_a_card_of_format_1_opens_and_a_later_one_asks_for_an_upgrade(cli, home):
    for name, text in (("old", FORMAT_1), ("new", "format: 2\nnovelty: 1\n")):
        (home / "models" / name).mkdir(parents=True)
        (home / "models" / name / "digits.yaml").write_text(text)
    assert robench.show_model("old")[0].classes == ["a", "no", "10"]
    assert "upgrade robench" in cli("models", "show", "new").err
    listed = cli("models", "list")
    assert listed.status == 0 and "old" in listed.out and "Left out" in listed.err
    assert cli("models", "remove", "new").status == 0


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"<html>"])
def test_damaged_weights_are_refused(damage):
    entry = store.save_entry(card(), b"weights")
    entry.weights.write_bytes(damage(b"weights"))
    with pytest.raises(InputError, match="checksum"):
        load_registered("m")


@pytest.mark.parametrize("failing", ["write_bytes", "write_text"])
def test_a_full_disk_leaves_the_old_entry(monkeypatch, failing):
    folder = store.save_entry(card(), b"old").path.parent
    before, write = files(folder), getattr(Path, failing)

    def half_written(path, content, **options):
        write(path, content[:2], **options)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, failing, half_written)
        store.save_entry(card(), b"new", replace=True)
    assert stored() == b"old" and files(folder) == before


def test_concurrent_writers_and_readers_always_see_a_whole_entry():
    def claim(number):
        try:
            return store.save_entry(card(), b"%d" % number) and number
        except InputError:
            return None

    def replace_and_read(number):
        store.save_entry(card(), b"%d" % number, replace=True)
        return int(stored())

    with ThreadPoolExecutor(4) as pool:
        assert [number for number in pool.map(claim, range(1, 5)) if number] == [int(stored())]
        assert set(pool.map(replace_and_read, range(12))) <= set(range(12))
    assert len(files(store.card_path("m", "digits").parent)) == 2


def test_a_reader_follows_an_entry_that_is_replaced_under_it():
    old = store.save_entry(card(), b"old")
    new = store.save_entry(card(), b"new", replace=True)
    assert store.read_weights(old) == (new, b"new")


def test_which_entry_a_name_means(cli, tmp_path):
    def chosen(*arguments):
        entry = choose_entry(*arguments)
        return entry.location, entry.card.dataset

    assert chosen("sf-resnet18") == ("zoo", "digits")
    assert chosen("sf-resnet18", "Imagenette") == chosen("sf-resnet18@imagenette") == ("zoo", "imagenette")
    with pytest.raises(InputError, match="no entry for svhn"):
        chosen("sf-resnet18", "svhn")
    store.save_entry(card("vgg11", "mnist"), b"")
    assert chosen("vgg11") == chosen("vgg11", tmp_path) == ("user", "mnist")
    assert chosen("vgg11", "digits") == ("zoo", "digits")
    store.save_entry(card("vgg11", "svhn"), b"")
    with pytest.raises(InputError, match="vgg11@mnist or vgg11@svhn"):
        chosen("vgg11")
    assert "--dataset mnist or svhn" in cli("models", "remove", "vgg11").err
    assert cli("models", "remove", "vgg11", "--dataset", "svhn").status == 0 and chosen("vgg11") == ("user", "mnist")
    assert "cannot be removed" in cli("models", "remove", "resnet18").err
    assert "did you mean 'sf-resnet18'" in cli("models", "show", "sf-resnet-18").err


def test_a_card_builds_its_model_with_flags_overriding():
    result = robench.train(model="small-cnn", dataset="digits", epochs=1, samples=64)
    assert (result.model, result.recipe["batch_size"], len(result.history)) == ("small-cnn", 64, 1)
    assert choose_entry("small-cnn").location == "user"


def test_a_card_without_weights_says_how_to_build_them_and_at_what_cost():
    with pytest.raises(InputError, match=r"`robench train --model sf-vgg11 --dataset flowers102`.*on two cores"):
        load_registered("sf-vgg11", "flowers102")


def test_every_card_in_the_zoo_can_be_built():
    entries = list(store.all_entries())
    assert {entry.card.name for entry in entries if entry.card.on_first_use} >= set(ARCHITECTURES)
    for entry in entries:
        check_architecture(entry.card.architecture)
        assert load_recipe(recipe_of(entry.card)).split == entry.card.split and entry.card.cost
        assert entry.path == store.card_path(entry.card.name, entry.card.dataset, "zoo")


def test_shipped_weights_match_their_cards_and_stay_small():
    shipped = [entry for entry in store.all_entries() if entry.weights]
    assert {entry.card.name for entry in shipped} == {"sf-resnet18", "small-cnn"}
    assert sum(entry.weights.stat().st_size for entry in shipped) < 25_000_000
    for entry in shipped:
        card, classifier, _ = load_registered(entry.card.name, "cifar10")
        assert classifier(torch.rand(2, 3, *card.size)).isfinite().all() and classifier.classes[0] == "airplane"


def test_adversarial_images_go_to_the_entry_that_takes_their_shape():
    def noise(side):
        return np.random.default_rng(0).random((10, side, side, 3), np.float32), np.arange(10)

    assert [choose_entry("sf-resnet18", noise(side)).card.dataset for side in (32, 96)] == ["digits", "cifar10"]
    with pytest.raises(InputError, match="sf-resnet18@cifar10 or sf-resnet18@digits"):
        choose_entry("sf-resnet18", noise(40))


def test_a_quick_entry_is_trained_once_and_then_kept(cli, tmp_path, monkeypatch):
    shrink_zoo("small-cnn")
    built = load_registered("small-cnn")[0]
    assert built.clean_accuracy > 0.9
    monkeypatch.setattr("robench.training.trainer.Trainer", None)
    assert load_registered("small-cnn")[0] == built
    # A path stands for whichever entry knows its images.
    test = load_images("digits")
    np.savez(tmp_path / "some.npz", x=test.read(slice(None)).numpy(), y=test.labels.numpy())
    assert choose_entry("small-cnn", tmp_path / "some.npz").card == built
    assert cli("models", "remove", "small-cnn").status == 0
    assert robench.show_model("small-cnn", "digits")[0].status == "trains on first use"
