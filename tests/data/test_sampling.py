import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import load_images, save_folder, stripe_reader, striped

from robench.data import sampling
from robench.data.sampling import subset_rows
from robench.loading.model_and_data import load_model_and_data

COUNT = 2000
RANDOM = np.random.RandomState(1)
X = RANDOM.randint(0, 200, (COUNT, 4, 4), np.uint8)
Y = RANDOM.randint(0, 10, COUNT)
HARD = RANDOM.rand(COUNT) < np.where(Y < 4, 0.2, 0.6)

ORDERS = {
    "class": np.argsort(Y, kind="stable"),
    "superclass": np.argsort(Y >= 4, kind="stable"),
    "blocks": np.lexsort((Y, np.arange(COUNT) // 500)),
    "difficulty": np.argsort(HARD, kind="stable"),
    "difficulty within a class": np.lexsort((HARD, Y)),
    "a sorted start": np.r_[np.argsort(Y[:250]), 250:COUNT],
}
easy_first = ORDERS["difficulty"]
ORDERS["classes in turn"] = easy_first[np.lexsort((Y[easy_first], sampling.ranks_within(Y[easy_first])))]


@pytest.mark.parametrize("name", ORDERS)
def test_a_subset_represents_the_set_in_any_order(name):
    order = ORDERS[name]
    images = load_images((X[order], Y[order]))
    rows = subset_rows(images, 200)
    assert np.abs(np.bincount(Y[order][rows]) - np.bincount(Y) / 10).max() <= 1.5
    assert HARD[order][rows].mean() == pytest.approx(HARD.mean(), abs=0.02 if "difficulty" in name else 0.07)
    assert set(subset_rows(images, 50)) < set(rows)


def test_sources_that_follow_each_other_are_all_sampled():
    brighter = load_images((X + np.where(np.arange(COUNT) < COUNT // 2, 0, 30).astype(np.uint8)[:, None, None], Y))
    repeated = load_images((np.tile(X[:400], (5, 1, 1)), np.tile(Y[:400], 5)))
    for images in (brighter, repeated):
        assert np.bincount(subset_rows(images, 200) // 400).tolist() == pytest.approx([40] * 5, abs=5)


def test_all_parts_together_are_all_sampled(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=X[:1500], y_train=Y[:1500], x_test=X[1500:], y_test=Y[1500:])
    rows = subset_rows(load_images(tmp_path / "d.npz", split="all"), 200)
    assert (rows >= 1500).sum() == pytest.approx(50, abs=5)


@pytest.mark.parametrize(("classes", "size"), [(2, 50), (2, 2000), (10, 100), (10, 2000), (100, 2000), (1000, 2000)])
def test_a_shuffled_set_gives_its_start(classes, size):
    for seed in range(10):
        images = load_images((X[:size], np.random.RandomState(seed).randint(0, classes, size)))
        assert all(subset_rows(images, count).tolist() == list(range(count)) for count in (1, 40))


def test_mnist_gives_its_start_though_its_labels_have_a_pattern(monkeypatch):
    labels = np.r_[Y[:1000], np.arange(1000) % 10]
    assert subset_rows(load_images((X, labels)), 40).max() > 1000
    monkeypatch.setattr(sampling, "MNIST_TEST_LABELS", hashlib.sha256(labels.astype("<i8")).hexdigest())
    assert subset_rows(load_images((X, labels)), 40).tolist() == list(range(40))


def test_digits_give_their_start():
    assert subset_rows(load_images("digits"), 100).tolist() == list(range(100))


@given(st.lists(st.integers(3, 30), min_size=2, max_size=12), st.integers(1, 60))
def test_a_subset_of_a_sorted_set_covers_the_classes(sizes, count):
    labels = np.arange(len(sizes)).repeat(sizes)
    rows = subset_rows(load_images((X[: len(labels)], labels)), count)
    assert len(set(rows)) == min(count, len(labels))
    assert len(set(labels[rows])) == min(count, len(sizes))


def test_a_subset_of_a_folder_spans_each_class_and_is_always_the_same(tmp_path):
    folder = save_folder(tmp_path / "photos", *striped(60), [0, 1, 2])
    rows = load_model_and_data(stripe_reader(), dataset=folder, samples=9).images.store_rows
    assert rows.tolist() == [4, 9, 17, 24, 27, 32, 44, 52, 57]  # baselines depend on this very choice
