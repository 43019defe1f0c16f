import json

import numpy as np
import pytest
import torch
from linear import Linear, as_dataset, saved
from scipy.fft import dctn
from sklearn.tree import DecisionTreeClassifier
from toys import save_picture

import robench
from robench.analysis import detector
from robench.analysis.detector import Detector, histograms
from robench.attacks.threats import Linf
from robench.data.transform import ImageTransform

SHAPE = (3, 16, 16)


def smooth(count=80):
    """Like enlarged photographs, these have next to no high frequencies."""
    labels = torch.arange(count) % 2
    coarse = torch.rand(count, 3, 2, 2, generator=torch.Generator().manual_seed(0)) * 0.2 + 0.3
    x = torch.nn.functional.interpolate(coarse + 0.2 * labels.view(-1, 1, 1, 1), 16, mode="bilinear")
    return (x * 255).round() / 255, labels


def test_the_features_are_a_histogram_of_jpeg_coefficients():
    x = 0.5 + 0.02 * torch.randn(4, *SHAPE, generator=torch.Generator().manual_seed(0))
    blocks = (255 * x.double().numpy() - 128).reshape(4, 3, 2, 8, 2, 8)
    expected = [np.histogram(image, 5, (-3, 3))[0] for image in dctn(blocks, axes=(3, 5), norm="ortho")]
    assert np.allclose(histograms(x) * 768, expected, atol=1e-3)
    assert histograms(x[..., :13, :10]).shape == (4, 5)


def test_a_saved_tree_scores_as_scikit_learn_does(tmp_path):
    clean, attacked, others = np.random.default_rng(0).random((3, 200, 5), np.float32)
    attacked[:, 2] += 0.3
    Detector.fit(clean, attacked, "ε", ImageTransform((8, 8), 3)).save(tmp_path / "tree.json")
    tree = DecisionTreeClassifier(min_samples_leaf=detector.SMALLEST_LEAF, random_state=0)
    expected = tree.fit(np.r_[clean, attacked], np.repeat([0, 1], 200)).predict_proba(others)[:, 1]
    assert len(set(expected)) > 3 and np.array_equal(Detector.load(tmp_path / "tree.json").scores(others), expected)


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_benign_changes_are_of_the_right_size(channels):
    x = smooth(4)[0][:, :channels, :, :12]
    assert 0 < (detector.recompressed(x) - x).abs().mean() < 0.01
    assert torch.allclose((detector.noisy(x, Linf(0.03)) - x).abs(), torch.tensor(0.03), atol=1e-6)


@pytest.mark.parametrize(("norm", "eps"), [("linf", "8/255"), ("dct", 0.003)])
def test_on_smooth_images_it_detects_attacks_and_noise_alike(norm, eps):
    (row,) = robench.detect(Linear(0, SHAPE), dataset=as_dataset(*smooth()), norm=norm, eps=eps, test_eps="0,0.0029")
    assert (row.accuracy, row.tpr, row.fpr, row.auroc, row.held_out) == (1, 1, 0, 1, 40)
    assert (row.noise_fpr, row.jpeg_fpr, row.rounded_tpr, row.rounded_fpr) == (1, 0, 1, 0)
    assert [(one.attack, one.tpr, one.auroc) for one in row.unseen[:2]] == [("fgsm", 1, 1), ("pgd", 0, 0.5)]
    assert sum(row.pixel_histogram.shares["clean"]) == pytest.approx(1)


def test_rounding_hides_an_attack_of_less_than_half_a_level():
    (row,) = robench.detect(Linear(0, SHAPE), dataset=as_dataset(*smooth()), eps="0.45/255")
    assert row.tpr > row.fpr + 0.2 and row.rounded_tpr == row.rounded_fpr


def test_no_version_of_a_held_out_image_is_fitted_on(monkeypatch):
    """With an attack too small to move a histogram, a twin on the other side would be an equal row."""
    fitted, tested = [], []
    fit, scores = Detector.fit, Detector.scores
    monkeypatch.setattr(Detector, "fit", lambda *given: fitted.extend(given[:2]) or fit(*given))
    monkeypatch.setattr(Detector, "scores", lambda self, features: tested.append(features) or scores(self, features))
    monkeypatch.setattr("robench.evaluation.detection.histograms", lambda x: x.flatten(1)[:, :5].numpy())
    x, labels = smooth()
    x[:, 0, 0, 0] = torch.arange(80) * 3 / 255
    robench.detect(Linear(0, SHAPE), dataset=as_dataset(x, labels), eps=1e-4)
    clean, attacked, *held_out = (set((rows[:, 0] * 85).round()) for rows in (*fitted, *tested[:2], *tested[-2:]))
    assert clean == attacked and len(clean) == 40
    assert all(images == set(range(80)) - clean for images in held_out)


def test_the_command_saves_a_detector_and_applies_it_to_files(cli, tmp_path):
    x, labels = smooth()
    (tmp_path / "net.py").write_text("import linear\ndef build(): return linear.Linear(0, (3, 16, 16))")
    common = "detect", "--model", f"{tmp_path}/net.py:build", "--dataset", saved(tmp_path, x, labels)
    ran = cli(*common, "--save-detector", tmp_path / "d.json", "--plot", tmp_path / "d.pdf")
    assert "mostly detects noise" in ran.out and (tmp_path / "d.pdf").read_bytes().startswith(b"%PDF")
    assert "at least 20 images" in cli(*common, "--samples", 5).err

    for name, image in {"=a.png": x[0], "deep/b.PNG": detector.noisy(x[:1], Linf(8 / 255))[0]}.items():
        save_picture(tmp_path / "in" / name, (image * 255).round().byte().permute(1, 2, 0).numpy())
    (tmp_path / "in" / "notes.txt").write_text("not an image")
    applied = "detect", "--detector", tmp_path / "d.json", "--images", tmp_path / "in"
    rows = cli(*applied, "--format", "json").rows
    assert [(row["file"], row["verdict"]) for row in rows] == [("=a.png", "clean"), ("deep/b.PNG", "attacked")]
    save_picture(tmp_path / "in" / "wide.png", np.zeros((16, 40, 3), np.uint8))
    assert [row.resized for row in robench.apply_detector(tmp_path / "d.json", tmp_path / "in")] == [False, False, True]
    assert "1 of 3 files" in cli(*applied, "--format", "html").out
    (tmp_path / "in" / "cut.png").write_bytes(b"\x89PNG")
    assert (ran := cli(*applied)).status == 2 and "cut.png" in ran.err


FIRST_FORMAT = {
    "format": 1,
    "fitted_on": "x",
    "size": [16, 16],
    "channels": 3,
    "crop": 1.0,
    "interpolation": "bilinear",
    "nodes": [{"score": 0.5, "bin": 2, "threshold": 1e-05, "children": [1, 2]}, {"score": 1.0}, {"score": 0.0}],
}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "upgrade"),
        ({"nodes": [{"score": 0, "children": [0, 0]}]}, "later nodes"),
        ({"nodes": 3}, "nodes"),
    ],
)
def test_a_detector_file_is_checked(tmp_path, change, cause):
    (file := tmp_path / "d.json").write_text(
        json.dumps(FIRST_FORMAT, indent="\t"), encoding="utf-8-sig", newline="\r\n"
    )
    assert Detector.load(file).scores(np.eye(5)[1:3]).tolist() == [1, 0]
    file.write_text(json.dumps(FIRST_FORMAT | change))
    with pytest.raises(robench.InputError, match=cause):
        Detector.load(file)


def test_what_the_detector_was_fitted_on_is_never_called_unseen():
    options = {"dataset": as_dataset(*smooth(20)), "allow_low_accuracy": True, "attack": "fgsm", "eps": 0.02}
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 2))
    (row,) = robench.detect(model, test_attack="fgsm", test_eps="0.02,0.01,0.01", **options)
    assert [(one.attack, one.eps) for one in row.unseen] == [("fgsm", 0.01)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--detector kept.json --images . --output ./kept.json", "would overwrite"),
        ("--model small-cnn --save-detector kept.json --output kept.json", "would overwrite"),
        ("--model small-cnn --output histograms.png", "use --plot"),
        ("--model small-cnn --norm l1", "only for `robench attack`"),
        ("--model small-cnn --eps=", "needs a radius"),
    ],
)
def test_options_that_would_lose_or_mislead_are_refused(cli, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept.json").write_text("kept")
    ran = cli("detect", *options.split())
    assert (ran.status, (tmp_path / "kept.json").read_text()) == (2, "kept") and cause in ran.err
