"""A run from start to registration: resuming, failing and sharing the work."""

import csv
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from toys import load_part

import robench
from robench.errors import InputError
from robench.loading.registered import load_registered
from robench.registry import store
from robench.results.training import Epoch
from robench.training import run, trainer
from robench.training.plan import make_plan
from robench.training.recipe import Recipe, load_recipe, recipe_names
from robench.training.run import overfitting_began

TINY = {"image_size": 8, "samples": 96, "batch_size": 32, "steps": 1, "validation_steps": 1, "device": "cpu"}
FLAGS = ["--arch", "wrn-10-1", "--image-size", 8, "--samples", 96, "--batch-size", 32, "--device", "cpu"]


def train(name="m", **settings):
    return robench.train("wrn-10-1", name=name, **{"epochs": 3} | TINY | settings)


def checksum(name):
    return robench.show_model(name)[0].checksum


def interrupted(**settings):
    def stop(epoch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(on_epoch=stop, **settings)


def test_a_run_logs_plots_and_registers(cli):
    ran = cli("train", *FLAGS, "--recipe", "trades", "--fsr", 0.01, "--steps", 1, "--epochs", 2, "--name", "mine",
              "--set", "trades-beta=6", "--format", "json")  # fmt: skip
    (row,) = ran.rows
    assert ran.status == 0 and "Epoch 2/2" in ran.err
    assert (row["recipe"]["method"], row["recipe"]["fsr"], row["recipe"]["trades_beta"]) == ("trades", 0.01, 6)
    folder = Path(row["folder"])
    assert sorted(path.name for path in folder.iterdir()) == ["curves.png", "log.csv"]
    log = list(csv.DictReader((folder / "log.csv").read_text().splitlines()))
    assert [float(line["calibration_error"]) for line in log] == [e["calibration_error"] for e in row["history"]]
    card, classifier, _ = load_registered("mine-last")
    images = make_plan("m", "wrn-10-1", "digits", Recipe(image_size="8"), samples=96).test
    assert card.clean_accuracy == (classifier(images.read(slice(None))).argmax(1) == images.labels).sum().item() / 96


def test_the_best_checkpoint_is_chosen_on_validation_images_alone(monkeypatch):
    figures, seen, weights = iter([0.2, 0.6, 0.4]), set(), []

    def validate(model, images, *_):
        seen.update(images.store_rows)
        weights.append(model.network.fc.weight.detach().clone())
        return {"clean_accuracy": 0.3 * len(weights), "robust_accuracy": next(figures), "calibration_error": 0}

    monkeypatch.setattr(run, "validate", validate)
    assert train(recipe="pgd-at").best_epoch == 2
    assert torch.equal(load_registered("m")[1].network.fc.weight, weights[1])
    assert torch.equal(load_registered("m-last")[1].network.fc.weight, weights[2])
    assert seen and seen <= set(load_part("digits", part="validation").store_rows)


@pytest.mark.parametrize("settings", [{"recipe": "quick", "awp": 0.01}, {"recipe": "free-at", "replays": 2}])
def test_a_resumed_run_ends_with_the_same_weights(settings):
    whole = train("whole", **settings)
    interrupted(**settings)
    epochs = []
    resumed = train(on_epoch=epochs.append, **settings)
    assert [epoch.epoch for epoch in epochs] == [2, 3]
    assert [epoch.loss for epoch in resumed.history] == [epoch.loss for epoch in whole.history]
    assert (checksum("m"), checksum("m-last")) == (checksum("whole"), checksum("whole-last"))


@pytest.mark.parametrize("change", [{"lr": 0.002}, {"seed": 1}, {"samples": 64}])
def test_another_run_never_picks_up_the_state(change):
    interrupted()
    epochs = []
    train(on_epoch=epochs.append, **change)
    assert len(epochs) == 3


def test_a_run_killed_while_registering_finishes_without_training(monkeypatch):
    save = store.save_entry
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(store, "save_entry", lambda card, *rest, **more: save(card, *rest, **more) and sys.exit())
        train()
    train(on_epoch=pytest.fail)
    assert checksum("m")


def test_an_entry_is_replaced_only_when_told_to():
    train(epochs=1)
    first = checksum("m")
    for seed in (0, 1):
        with pytest.raises(InputError, match=r"already registered.*--replace"):
            train(epochs=1, seed=seed, on_epoch=pytest.fail)
    assert checksum("m") == first
    train(epochs=1, seed=1, replace=True)
    assert checksum("m") != first


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_weights(cli, home, monkeypatch):
    monkeypatch.setattr(trainer, "rate_factor", lambda recipe, step, steps: 1 if step < 3 else 1e38)
    ran = cli("train", *FLAGS, "--epochs", 3, "--fsr", 0.01, "--name", "m")
    assert ran.status == 4 and "no longer a finite number in epoch 2" in ran.err
    (kept,) = home.glob("training/m/*/last.safetensors")
    assert all(tensor.isfinite().all() for tensor in load_file(kept).values())
    assert "m" not in store.names()


def test_a_disk_without_room_is_found_before_the_work(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(InputError, match="are free"):
        train(on_epoch=pytest.fail)


def test_catastrophic_overfitting_is_noticed(cli, monkeypatch):
    def history(*pairs):
        figures = {"lr": 1, "loss": 1, "clean_accuracy": 0.8, "calibration_error": 0, "seconds": 1}
        return [Epoch(epoch=n, train_accuracy=a, robust_accuracy=b, **figures) for n, (a, b) in enumerate(pairs, 1)]

    fast = Recipe(method="n-fgsm")
    assert overfitting_began(history((0.4, 0.3), (0.5, 0.4), (0.9, 0.02), (0.95, 0)), fast) == 3
    assert overfitting_began(history((0.2, 0.05), (0.5, 0.45), (0.85, 0.4)), fast) is None  # ordinary overfitting
    assert overfitting_began(history((0.9, 0)), Recipe()) is None
    assert overfitting_began(history((0.9, 0), (0.9, 0.4), (0.9, 0)), fast, pretrained=True) == 3

    monkeypatch.setattr(trainer.Trainer, "train_epoch", lambda *_: (0.1, 0.9))
    monkeypatch.setattr(run, "validate", lambda *_: {"clean_accuracy": 1, "robust_accuracy": 0, "calibration_error": 0})
    ran = cli("train", *FLAGS, "--recipe", "n-fgsm", "--epochs", 1)
    assert "Catastrophic overfitting" in ran.err and "Catastrophic overfitting began in epoch 1" in ran.out


def test_the_api_is_silent_and_leaves_the_caller_alone(capsys):
    train("plain", epochs=1)
    state = torch.get_rng_state()
    with torch.inference_mode():
        train(epochs=1)
    assert checksum("m") == checksum("plain")
    assert torch.equal(torch.get_rng_state(), state) and capsys.readouterr() == ("", "")


def test_any_data_set_trains_and_holds_out_test_images(tmp_path):
    y = np.arange(200) % 2
    x = np.random.default_rng(0).integers(0, 100, (200, 6, 10, 1)) + 150 * y[:, None, None, None]
    np.savez(tmp_path / "my set.npz", x=x.astype(np.uint8), y=y)
    result = robench.train("small-cnn", tmp_path / "my set.npz", name="m", epochs=2, batch_size=32, validation_steps=1)
    card = load_registered("m")[0]
    assert (result.clean_accuracy, result.samples, result.recipe["flip"]) == (1, 20, False)
    assert (card.dataset, card.split, card.size, card.classes) == (str(tmp_path / "my set.npz"), "80/10/10", (6, 10), 2)
    assert make_plan("m", "sf-resnet18", tmp_path / "my set.npz", Recipe()).card.size == (8, 16)


def test_recipes_can_be_copied_edited_and_overridden(cli, tmp_path):
    (tmp_path / "copy.yaml").write_text(cli("recipes", "trades-awp").out)
    (tmp_path / "mine.yaml").write_text("base: copy.yaml\noptimizer: SGD\nlr: 5e-2\nepochs: 7\neps: 4/255\n")
    recipe = load_recipe(tmp_path / "mine.yaml", {"epochs": 9})
    assert recipe == load_recipe("trades-awp", {"lr": 0.05, "epochs": 9, "eps": "4/255", "awp_start": 0.05})
    assert [line.split()[0] for line in cli("recipes").out.splitlines()] == recipe_names()
    assert all(load_recipe(name).threat.eps < 0.04 for name in recipe_names())


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("lr: 0.1\nepoch: 3", [], "r.yaml, line 2: epoch: unknown key 'epoch': did you mean 'epochs'"),
        ("base: r.yaml", [], "circle"),
        ("base: trade", [], "line 1: base: unknown recipe 'trade': did you mean 'trades'"),
        ("eps: 8", [], "did you mean 8/255"),
        ("base: trades", ["--norm", "l2"], "needs its own eps"),
        ("base: trades", ["--epochs", 0], "epochs: should be greater than 0"),
        ("base: trades", ["--fsr", "nan"], "finite"),
        ("base: trades", ["--set", "replay=2"], "did you mean 'replays'"),
        ("base: trades", ["--name", "../m"], "cannot name a model"),
        ("base: trades", ["--arch", "sf-resnet18", "--image-size", 28], "multiples of 8"),
    ],
)
def test_mistakes_stop_before_any_work(cli, tmp_path, home, text, flags, cause):
    (tmp_path / "r.yaml").write_text(text)
    ran = cli("train", *FLAGS, "--recipe", tmp_path / "r.yaml", *flags)
    assert ran.status == 2 and cause in ran.err and len(ran.err.splitlines()) == 1
    assert not home.exists()


WATCHED = """
import os, pathlib
from robench.cli import main
from robench.training.run import TrainingRun

finish = TrainingRun.finish

def finish_and_tell(run, on_epoch):
    finish(run, on_epoch)
    pathlib.Path(__file__).with_name(os.environ["RANK"]).write_bytes(run.trainer.weights())

TrainingRun.finish = finish_and_tell
main()
"""


def test_two_processes_under_torchrun_train_one_model(tmp_path):
    (tmp_path / "watched.py").write_text(WATCHED)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    flags = [*FLAGS, "--epochs", 2, "--samples", 640, "--set", "shift=0", "--name", "shared", "--format", "json"]
    # Batch norm sees one process's half, which matters less in a large batch. float32 is the same on every processor.
    flags += ["--batch-size", 128, "--set", "precision=float32"]
    ran = subprocess.run(
        [sys.executable, *launch, tmp_path / "watched.py", "train", *map(str, flags)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert ran.returncode == 0 and ran.stderr.count("Epoch 2/2") == 1, ran.stderr
    registered = Path(robench.show_model("shared-last")[0].weights)
    assert (tmp_path / "0").read_bytes() == (tmp_path / "1").read_bytes() == registered.read_bytes()
    (row,) = json.loads(ran.stdout)["results"]
    alone = train("alone", epochs=2, samples=640, shift=0, batch_size=128, precision="float32")
    assert [epoch["loss"] for epoch in row["history"]] == pytest.approx([e.loss for e in alone.history], abs=0.05)


def test_labels_in_a_file_of_their_own_are_remembered_and_no_output_replaces_them(cli, tmp_path):
    images, labels = tmp_path / "scans.npy", tmp_path / "truth.npy"
    np.save(images, np.random.default_rng(0).random((40, 8, 8, 3), np.float32))
    np.save(labels, np.arange(40) % 2)
    command = "train", *FLAGS, "--dataset", images, "--labels", labels, "--epochs", 1, "--name", "m"
    assert "would overwrite" in cli(*command, "--output", labels).err
    assert cli(*command).status == 0
    assert robench.attack("m", eps=0.01, attack="fgsm", allow_low_accuracy=True)[0].samples == 4
    listed = cli("models", "list").out
    assert "scans.npy" in listed and max(map(len, listed.splitlines())) <= 80


def test_photographs_of_many_sizes_get_the_papers_size(tmp_path):
    for part in ("train", "val"):
        for index in range(6):
            (folder := tmp_path / "imagenette2" / part / ["n01440764", "n02102040"][index % 2]).mkdir(
                parents=True, exist_ok=True
            )
            Image.new("RGB", (20 + index, 30), (40 * index, 0, 0)).save(folder / f"{index}.JPEG", "JPEG")
    plan = make_plan("mine", "sf-resnet18", "imagenette", load_recipe("sf-paper"), data_root=tmp_path)
    assert plan.train.shape == plan.test.shape == (3, 256, 256)
