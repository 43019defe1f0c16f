import csv
import io
import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from toys import save_picture, stripe_reader, striped

import robench
from robench.data.corruptions.names import GROUPS, NAMES, SEVERITIES
from robench.evaluation import corruptions as evaluation
from robench.execution.runner import CHUNK_IMAGES
from robench.render.kinds import REPORT
from robench.results.statistics import sign_flip_p_value

NETS = """
import torch
from toys import stripe_reader

def threshold(level=127.5):
    layer = torch.nn.Linear(64, 2)
    layer.weight.data = torch.tensor([[0.0], [255 / 64]]).repeat(1, 64)
    layer.bias.data = torch.tensor([float(level), 0])
    return torch.nn.Sequential(torch.nn.Flatten(), layer)
"""
LEVELS = np.arange(5, 245, 10)
"""Of plain grey images, whose class is whether they are above 127.5."""
ADDED = (0.05, 0.1, 0.15, 0.2, 0.3)
GREYS = "--dataset", "greys.npz"
BRIGHTNESS = "corruptions", "--model", "nets.py:threshold", *GREYS, "--corruption", "brightness"


def right_when_brighter(level=127.5):
    """Severities × images. Pixels are truncated to 8 bits, as in the official sets."""
    return np.array([(np.floor(255 * added + LEVELS) > level) == (LEVELS > 127.5) for added in ADDED])


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(NETS)
    np.savez("greys.npz", x=np.tile(LEVELS.astype(np.uint8)[:, None, None, None], (8, 8, 1)), y=(LEVELS > 127.5) * 1)


def spoilt(name, severity, count=30):
    """Striped images, of which as many as the severity, and the corruption's place, show the wrong class."""
    x, y = striped(count)
    wrong = severity - 1 + (name != "brightness") * (NAMES.index(name) % 3)
    x[:wrong] = np.roll(x, -1, 0)[:wrong]
    return x, y, count - wrong


@pytest.fixture
def cifar_c(tmp_path):
    (folder := tmp_path / "TOY-C").mkdir()
    for name in NAMES:
        np.save(folder / f"{name}.npy", np.concatenate([spoilt(name, severity)[0] for severity in SEVERITIES]))
    np.save(folder / "spatter.npy", np.zeros((150, 12, 12, 3), np.uint8))
    np.save(folder / "labels.npy", np.tile(striped(30)[1], 5).astype(np.uint8))
    return folder


def write_imagenet_c(folder, names, severities=SEVERITIES, count=6, grouped=True):
    for name, severity in product(names, severities):
        group = next(group for group, its in GROUPS.items() if name in its) if grouped else ""
        for row, (pixels, label) in enumerate(zip(*spoilt(name, severity, count)[:2], strict=True)):
            file = folder / group / name / str(severity) / f"n0000000{label}" / f"{row}.JPEG"
            save_picture(file, pixels, format="JPEG", quality=100, subsampling=0)
    return folder


def test_brightness_has_a_closed_form(cli):
    rows, right = cli(*BRIGHTNESS, "--format", "json").rows, right_when_brighter()
    assert [(row["corruption"], row["severity"], row["samples"]) for row in rows] == [
        ("brightness", severity, 24) for severity in SEVERITIES
    ]
    assert [row["correct"] for row in rows] == right.sum(1).tolist() == [23, 21, 20, 19, 16]
    assert [row["accuracy"] for row in rows] == pytest.approx(right.mean(1))
    assert rows[0]["mean_accuracy"] == pytest.approx(right.mean())
    assert (rows[0]["clean_accuracy"], rows[0]["source"], rows[0]["mce"]) == (1, "generated", None)


def test_all_75_run_and_depend_on_the_seed_alone():
    def run(**options):
        seen = []
        model = stripe_reader()
        model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].sum((1, 2, 3)).tolist()))
        return robench.corruptions(model, dataset=striped(6), **options), seen

    rows, seen = run()
    assert [(row.corruption, row.severity) for row in rows] == list(product(NAMES, SEVERITIES))
    noisy = run(corruption="shot-noise", severity=2, batch_size=2)[1][-6:]
    assert noisy == seen[-6 * 69 :][:6]
    assert noisy != run(corruption="shot_noise", severity=2, seed=1)[1][-6:]


def test_a_nan_is_misclassified():
    def fragile(x):
        return torch.where(x.amax(1).flatten(1).amin(1, keepdim=True) > 0.25, torch.nan, stripe_reader()(x))

    (row,) = robench.corruptions(fragile, dataset=striped(6), corruption="brightness", severity=5)
    assert (row.clean_accuracy, row.correct) == (1, 0)
    assert "NaN" in row.findings[0]


def test_fail_under_judges_the_mean(cli):
    assert cli(*BRIGHTNESS, "--fail-under", "82.5%").status == 0
    failed = cli(*BRIGHTNESS, "--fail-under", "82.6%")
    assert failed.status == 1
    assert "mean accuracy is 82.50%, under 82.60%" in failed.err


def test_every_format_says_generated_and_keeps_names_as_text(cli, tmp_path):
    name = "=<b>$x_1"
    rows = robench.corruptions("nets.py:threshold", dataset="greys.npz", corruption="brightness", name=name)
    for form, wide in product(("table", "json", "csv", "markdown", "latex"), (False, True)):
        (tmp_path / "earlier").write_text(text := robench.format_results(rows, form, wide=wide))
        assert "generated" in text
        assert REPORT.recognises(tmp_path / "earlier")
    assert next(csv.DictReader(io.StringIO(robench.format_results(rows, "csv"))))["model"] == f"'{name}"
    (wide,) = json.loads(robench.format_results(rows, "json", wide=True))["results"]
    assert (wide["Clean"], wide["brightness"]) == pytest.approx((1, 0.825))
    assert cli(*BRIGHTNESS, "--name", name, "--output", "report.html", "--plot", "heat.svg").status == 0
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;" in page and "<b>$" not in page and "robench corruptions --model" in page
    assert "generated corruptions" in (tmp_path / "heat.svg").read_text()


@pytest.mark.parametrize("from_files", [False, True])
def test_an_interrupted_run_resumes(from_files, cifar_c, monkeypatch):
    monkeypatch.setitem(CHUNK_IMAGES, "cpu", 15)
    options = {"dataset": cifar_c if from_files else striped(30), "corruption": "fog", "severity": [4, 5]}
    expected = robench.corruptions(stripe_reader(), **options)
    done, stop_at = [], [1]

    def counting(chunk, *rest, evaluate=evaluation.CorruptionChunk.evaluate):
        if chunk.corruptions and len(done) in stop_at:
            raise KeyboardInterrupt(stop_at.clear())
        done.extend(chunk.corruptions[:1])
        return evaluate(chunk, *rest)

    monkeypatch.setattr(evaluation.CorruptionChunk, "evaluate", counting)
    with pytest.raises(KeyboardInterrupt):
        robench.corruptions(stripe_reader(), **options)
    assert [*map(dict, robench.corruptions(stripe_reader(), **options))] == [*map(dict, expected)]
    assert len(done) == (4 if from_files else 2)


def test_the_cifar_layout_is_read_by_severity_without_its_extras(cifar_c):
    rows = robench.corruptions(stripe_reader(), dataset=cifar_c)
    expected = [spoilt(name, severity)[2] for name, severity in product(NAMES, SEVERITIES)]
    assert [row.correct for row in rows] == expected
    assert (rows[0].source, rows[0].clean_accuracy, rows[0].mce, rows[0].samples) == ("files", None, None, 30)
    assert rows[0].mean_accuracy == pytest.approx(np.mean(expected) / 30)
    assert "generated" not in robench.format_results(rows)
    (row,) = robench.corruptions(stripe_reader(), dataset=cifar_c, corruption="brightness", severity=3, index="1,2,3")
    assert (row.samples, row.correct) == (3, 2)


def test_the_imagenet_layout_gives_mce_only_where_alexnets_errors_apply(tmp_path, monkeypatch):
    folder = write_imagenet_c(tmp_path / "net-c", NAMES)
    monkeypatch.setattr(evaluation, "IMAGENET_CLASSES", 3)
    monkeypatch.setattr(evaluation, "IMAGENET_C_SIZE", (12, 12))
    rows = robench.corruptions(stripe_reader(), dataset=folder)
    assert [row.correct for row in rows] == [spoilt(*one, 6)[2] for one in product(NAMES, SEVERITIES)]
    # As the paper's table rounds them.
    alexnet = [88.6, 89.4, 92.3, 82.0, 82.6, 78.6, 79.8, 86.7, 82.7, 81.9, 56.5, 85.3, 64.6, 71.8, 60.7]
    errors = 100 * (1 - np.array([row.accuracy for row in rows]).reshape(15, 5).mean(1))
    assert rows[0].mce == pytest.approx((errors / alexnet).mean(), abs=3e-4)
    assert robench.leaderboard()[0].mce == rows[0].mce
    assert robench.corruptions(stripe_reader(), dataset=folder, severity=1)[0].mce is None


def test_the_imagenet_layout_is_neither_cropped_nor_silently_resized(tmp_path):
    folder = write_imagenet_c(tmp_path / "net-c", ["brightness"], [1], grouped=False)
    options = {"dataset": folder, "corruption": "brightness", "severity": 1}
    for name, size in (("same", 12), ("larger", 16)):
        network = nn.Sequential(nn.AdaptiveAvgPool2d(12), stripe_reader())
        (tmp_path / f"{name}.py").write_text(
            "from torch import nn\nfrom toys import stripe_reader\n"
            "def build(): return nn.Sequential(nn.AdaptiveAvgPool2d(12), stripe_reader())"
        )
        robench.add_model(
            name, f"{name}.py:build", dataset=striped(), image_size=size, crop=0.9, allow_low_accuracy=True
        )
    (row,) = robench.corruptions("same", **options)
    assert (row.correct, row.data_fingerprint) == (6, robench.corruptions(network, **options)[0].data_fingerprint)
    with pytest.raises(robench.InputError, match="resizing weakens corruptions: add --image-size 12x12"):
        robench.corruptions("larger", **options)
    assert robench.corruptions("larger", image_size=16, **options)[0].correct == 6


def test_wrong_labels_are_caught_but_a_harsh_corruption_is_not_refused(cifar_c, tmp_path):
    np.save(cifar_c / "fog.npy", np.zeros((150, 12, 12, 3), np.uint8))
    assert robench.corruptions(stripe_reader(), dataset=cifar_c, corruption="fog")[0].correct == 10
    np.save(cifar_c / "labels.npy", (np.load(cifar_c / "labels.npy") + 1) % 3)
    with pytest.raises(robench.InputError, match=r"brightness at severity 1.*--class-map"):
        robench.corruptions(stripe_reader(), dataset=cifar_c, corruption="fog")
    harsh = write_imagenet_c(tmp_path / "net-c", ["snow"], [5], count=30)
    (row,) = robench.corruptions(
        nn.Sequential(stripe_reader(), nn.Threshold(1e9, 0)), dataset=harsh, corruption="snow", severity=5
    )
    assert row.correct == 10


def test_incomplete_copies_and_other_mistakes_are_named(cli, cifar_c, tmp_path):
    def refusal(command, dataset, *more):
        ran = cli(command, "--model", "nets.py:stripe_reader", "--dataset", dataset, *more)
        assert ran.status == 2
        return ran.err

    folder = write_imagenet_c(tmp_path / "net-c", ["brightness", "fog"], [1, 2])
    (folder / "weather/fog/2/n00000001/1.JPEG").unlink()
    assert "lacks snow, frost, fog/3, brightness/3" in refusal(
        "corruptions", folder, "--corruption", "weather", "--severity", 3
    )
    assert "2 lacks n00000001/1.JPEG" in refusal("corruptions", folder, "--corruption", "fog", "--severity", 2)
    for part in (cifar_c, folder, folder / "weather", folder / "weather/fog"):
        assert "`robench corruptions --dataset" in refusal("attack", part, "--eps", 0.1)
    for part, root in ((cifar_c / "fog.npy", cifar_c), (folder / "weather/fog/1", folder)):
        assert f"use --dataset {root} --corruption fog" in refusal("corruptions", part)
    assert "extra corruptions" in refusal("corruptions", cifar_c, "--corruption", "spatter")
    assert "--part train does not apply" in refusal("corruptions", cifar_c, "--part", "train")
    (cifar_c / "snow.npy").write_bytes((cifar_c / "snow.npy").read_bytes()[:-1])
    assert "snow.npy is cut short" in refusal("corruptions", cifar_c)
    np.save(cifar_c / "labels.npy", np.arange(150) // 50)
    assert "not ordered by severity" in refusal("corruptions", cifar_c)
    (cifar_c / "labels.npy").unlink()
    assert "no labels.npy" in refusal("corruptions", cifar_c)


def test_classes_may_be_called_as_corruptions_are(tmp_path):
    for row, (pixels, label) in enumerate(zip(*striped(6), strict=True)):
        save_picture(tmp_path / "skies" / ("fog", "frost", "snow")[label] / "1" / f"{row}.png", pixels)
    (row,) = robench.corruptions(stripe_reader(), dataset=tmp_path / "skies", corruption="contrast", severity=1)
    assert (row.source, row.correct) == ("generated", 6)


def test_only_the_same_corruptions_from_the_same_source_rank_together(cli, cifar_c):
    cli(*BRIGHTNESS, "--model", "nets.py:threshold:level=171.5", "--allow-low-accuracy")
    cli(*BRIGHTNESS, "--severity", 5)
    cli("attack", "--model", "nets.py:threshold", *GREYS, "--eps", 0.1, "--attack", "fgsm")
    robench.corruptions(stripe_reader(), dataset=cifar_c, corruption="brightness")
    rows = cli("leaderboard", "--norm", "corruptions", "--format", "json").rows
    assert {(row["threat"], row["rank"]): (row["clean_accuracy"], row["robust_accuracy"]) for row in rows} == {
        ("corruptions generated brightness", 1): pytest.approx((20 / 24, right_when_brighter(171.5).mean())),
        ("corruptions generated brightness", 2): pytest.approx((1, 0.825)),
        ("corruptions generated brightness severity 5", 1): pytest.approx((1, 16 / 24)),
        ("corruptions files brightness", 1): (None, pytest.approx(28 / 30)),
    }
    for more in ([], ["--wide"], ["--format", "csv"], ["--wide", "--format", "csv"]):
        ran = cli("leaderboard", *more)
        assert ran.status == 0 and "nan" not in ran.out and "generated" in ran.out and "files" in ran.out


def suite(**changes):
    content = {"models": "nets.py:threshold", "data": "greys.npz", "threats": {"corruption": "brightness"}}
    Path("suite.yaml").write_text(yaml.safe_dump(content | {"gates": {"baseline": "baseline.json"}} | changes))
    return "suite.yaml"


def test_a_baseline_catches_a_lower_mean():
    robench.run(suite(), update_baselines=True)
    assert robench.run(suite()).passed
    worse = {"model": "nets.py:threshold:level=93.5", "allow_low_accuracy": True}
    (gate,) = robench.run(suite(models=worse)).gates
    lost = right_when_brighter().sum(0) - right_when_brighter(93.5).sum(0)
    assert (gate.outcome, gate.p_value) == ("failed", pytest.approx(0.5 ** np.count_nonzero(lost)))
    assert f"({lost.sum()} lost, 0 gained" in gate.reason
    for tolerance, passed in ((lost.sum(), True), (lost.sum() - 1, False)):
        gates = {"baseline": "baseline.json", "tolerance": f"{tolerance}/120"}
        assert robench.run(suite(models=worse, gates=gates)).passed == passed


def test_a_baseline_is_of_the_same_corruptions_and_files(cifar_c):
    files = {"models": "nets.py:stripe_reader", "data": "TOY-C"}
    robench.run(suite(**files), update_baselines=True)
    assert robench.run(suite(**files)).passed
    np.save(cifar_c / "brightness.npy", np.concatenate([np.load(cifar_c / "brightness.npy")[:120], striped(30)[0]]))
    for changes, complaint in (
        ({}, r"another threat model \(corruptions files brightness\) than corruptions generated brightness"),
        (files | {"threats": {"corruption": "brightness", "severity": 1}}, "another threat model"),
        (files, "pixels or labels have changed"),
        (files | {"gates": {"accuracy": "clean", "floor": "1%"}}, "no clean images"),
        (files | {"threats": ["corruptions", 0.1], "gates": {"floor": "1%"}}, "only threat model is corruptions"),
        ({"threats": {"corruption": "fog", "eps": 0.1}}, r"line \d+.*eps"),
        ({"threats": {"severity": 6}}, r"line \d+.*from 1 to 5"),
        ({"per_image": "images.csv"}, "only corruptions"),
    ):
        with pytest.raises(robench.InputError, match=complaint):
            robench.run(suite(**changes))


def test_a_suite_mixes_attacks_and_corruptions(cli, tmp_path):
    threats, gates = [0.01, {"corruption": "brightness"}], [{"floor": "80%"}, {"floor": "90%", "norm": "corruptions"}]
    ran = cli(
        "run",
        suite(threats=threats, gates=gates, attacks="fgsm"),
        "--summary",
        "summary.md",
        "--per-image",
        "images.csv",
    )
    assert ran.status == 1
    assert "Gates: 2 passed, 1 failed" in ran.out and "Mean accuracy on greys.npz" in ran.out
    assert len((tmp_path / "images.csv").read_text().splitlines()) == 1 + 24


@pytest.mark.parametrize("gains", [[3, -1, -4, 0, -7, 2, -2, -2], [-75, 1, 1, 1], [1, -1, -1, -1, 0]])
def test_the_permutation_test_is_exact(gains):
    totals = np.array([np.dot(signs, gains) for signs in product((1, -1), repeat=len(gains))])
    assert sign_flip_p_value(np.array(gains), one_sided=True) == pytest.approx((totals <= sum(gains)).mean())
    assert sign_flip_p_value(np.array(gains)) == pytest.approx((abs(totals) >= abs(sum(gains))).mean())
