"""`robustbench:NAME`. That the networks equal RobustBench's own is checked by benchmarks/robustbench_check.py."""

import io
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import requests
import torch
from PIL import Image

import robench
from robench import InputError
from robench.data import published
from robench.data.arrays import from_arrays
from robench.loading import official_sets
from robench.loading.model_and_data import load_model_and_data
from robench.models.hubs import load_published
from robench.models.robustbench import cifar
from robench.models.robustbench.entries import choose_entry
from robench.models.robustbench.files import FOLDER_VARIABLE, file_names
from robench.models.robustbench.load import FAMILIES, _transform, empty_network
from robench.runtime.seeding import seeded

ENTRIES = published.published_entries()
LINF, L2 = (f"robustbench:Rice2020Overfitting@cifar10/{threat}" for threat in ("Linf", "L2"))
X = np.random.default_rng(0).integers(0, 256, (10, 32, 32, 3), np.uint8)
QUICK = {"dataset": (X, np.arange(10)), "allow_low_accuracy": True}
QUOTA_PAGE = b'<html><p class="uc-error-subcaption">Too many users have downloaded this file recently.</p></html>'


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(200)
        if self.server.as_file:
            self.send_header("Content-Disposition", 'attachment; filename="weights.pt"')
        self.end_headers()
        self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Every request goes here instead, and every CIFAR network is a small one."""
    small = tuple(replace(one, network="wrn 10 1") if one.loadable and not one.resizing else one for one in ENTRIES)
    monkeypatch.setattr(published, "_table", lambda: small)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(FOLDER_VARIABLE, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    get = requests.Session.get
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.content, server.as_file = [], QUOTA_PAGE, False
        local = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(requests.Session, "get", lambda self, url, **more: get(self, local + url, **more))
        threading.Thread(target=server.serve_forever, args=(0.001,), daemon=True).start()
        yield server
        server.shutdown()


def state(seed=0, classes=10):
    with seeded(seed):
        return FAMILIES["wrn"].build(classes, 10, 1).state_dict()


def as_bytes(content):
    torch.save(content, file := io.BytesIO())
    return file.getvalue()


def keep(spec, content, folder="models", member=0):
    path = Path(folder) / file_names(choose_entry(spec))[member]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else as_bytes(content))
    return path


def has(network, weights):
    return all(torch.equal(value, weights[key]) for key, value in network.state_dict().items())


def test_the_table_is_consistent():
    assert len({entry.spec for entry in ENTRIES}) == len(ENTRIES)
    assert sum(entry.loadable for entry in ENTRIES) >= 0.8 * len(ENTRIES)
    assert {entry.network.split()[0] for entry in ENTRIES if entry.loadable} == FAMILIES.keys()
    for entry in ENTRIES:
        assert 0 <= entry.robust_accuracy <= (entry.autoattack_accuracy or 1) and entry.clean_accuracy < 1
        assert not entry.loadable or (entry.weights and bool(entry.resizing) == (entry.dataset == "imagenet"))


@pytest.mark.parametrize(
    ("name", "dataset", "norm", "expected"),
    [
        ("Rice2020Overfitting", None, None, "cifar10/Linf"),
        ("Rice2020Overfitting", None, "l2", "cifar10/L2"),
        ("Rice2020Overfitting", "cifar100", "linf", "cifar100/Linf"),
        ("Rice2020Overfitting@CIFAR-100", "cifar10", "l2", "cifar100/Linf"),
        ("Rice2020Overfitting@l2", None, "linf", "cifar10/L2"),
        ("Standard@cifar10/corruptions", None, "linf", "cifar10/corruptions"),
        ("Carmon2019Unlabeled", None, "l2", "cifar10/Linf"),
    ],
)
def test_the_run_decides_only_what_the_spec_leaves_open(name, dataset, norm, expected):
    assert choose_entry(name, dataset, norm).spec.endswith(f"@{expected}")


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("Rice2020Overfitting", {"dataset": "cifar100", "norm": "l2"}, "several entries.*@cifar100/Linf"),
        ("Wong2020Fast", {"dataset": (X[:, :8], np.arange(10))}, "several entries.*@imagenet/Linf"),
        ("Rice2020Overfitting@imagenet", {}, "no entry Rice2020Overfitting@imagenet: choose"),
        ("rice2020overfiting", {}, "did you mean 'Rice2020Overfitting'"),
        ("Madry2018Towards", {}, "RobustBench has only its results"),
        ("Kang2021Stable", {}, "lacks its architecture, WideResNet-70-16, Neural ODE"),
        ("Salman2020Do_R18", {}, "ImageNet model: give --dataset"),
    ],
)
def test_an_unclear_or_missing_entry_is_refused_before_any_download(server, name, options, complaint):
    with pytest.raises(InputError, match=complaint):
        robench.attack(f"robustbench:{name}", eps=0.03, **options)
    assert not server.asked


def test_results_name_the_entry_that_the_norm_and_the_images_chose():
    keep(LINF, state(0)), keep(L2, state(1))
    [row] = robench.attack("robustbench:Rice2020Overfitting", norm="l2", eps=0.5, attack="fgsm", **QUICK)
    assert row.model == row.repeat["model"] == L2
    assert (
        row.model_checksum == load_model_and_data(L2, **QUICK).checksum != load_model_and_data(LINF, **QUICK).checksum
    )


def test_a_suite_names_the_entry_and_refuses_to_choose_between_its_norms(cli):
    keep(L2, state())
    np.savez("images.npz", x=X, y=np.arange(10))
    suite = """
models: [{model: "robustbench:Rice2020Overfitting"}]
data: [{dataset: images.npz, allow_low_accuracy: true}]
threats:
- {norm: l2, eps: 0.5, attacks: fgsm}
"""
    Path("suite.yaml").write_text(suite)
    assert L2 in cli("run", "suite.yaml").out
    Path("suite.yaml").write_text(suite + "- {norm: linf, eps: 0.03, attacks: fgsm}")
    assert "names several entries" in cli("run", "suite.yaml").err


def test_the_published_state_dict_is_taken_with_its_normalisation():
    wanted, other = state(0), state(1)
    keep("Kireev2021Effectiveness_RLAT", {"best": other, "last": wanted | {"model_preact_hl1.1.weight": torch.ones(1)}})
    classifier, _ = load_published("robustbench:Kireev2021Effectiveness_RLAT", None)
    assert has(classifier.network, wanted) and classifier.classes[0] == "airplane"
    assert classifier.normalisation[1] == pytest.approx([0.2471, 0.2435, 0.2616])
    saved = wanted | {"mu": torch.full((1, 3, 1, 1), 0.25), "sigma": torch.full((1, 3, 1, 1), 2.0)}
    keep(LINF, {"ema": other, "state_dict": {f"module.model.{key}": value for key, value in saved.items()}})
    classifier, _ = load_published(LINF, None)
    assert has(classifier.network, wanted) and classifier.normalisation == ([0.25] * 3, [2.0] * 3)
    keep(LINF, state(classes=100))
    with pytest.raises(InputError, match=r"Rice2020Overfitting\.pt does not fit the model: wrong shape: fc"):
        load_published(LINF, None)


def test_an_ensemble_reads_a_file_for_each_member_and_can_be_registered(monkeypatch):
    spec = "robustbench:Chen2020Adversarial"
    assert [keep(spec, state(n), "elsewhere", n).name for n in range(3)][2] == "Chen2020Adversarial.pt_m2.pt"
    monkeypatch.setenv(FOLDER_VARIABLE, "elsewhere")
    assert robench.add_model("mine", spec, **QUICK).architecture == f"{spec}@cifar10/Linf"
    monkeypatch.delenv(FOLDER_VARIABLE)
    members = load_model_and_data("mine", **QUICK).classifier.network.members
    assert all(has(member, state(n)) for n, member in enumerate(members))


def test_own_weights_replace_the_published_ones(server):
    torch.save(state(classes=12), "own.pth")
    loaded = load_model_and_data(LINF, weights="own.pth", **QUICK)
    assert has(loaded.classifier.network, state(classes=12)) and loaded.name == f"{LINF} (own.pth)"
    assert not server.asked


def test_an_entry_is_fine_tuned_from_the_weights_of_the_training_norm():
    keep(L2, state())
    options = {"dataset": (np.tile(X, (2, 1, 1, 1)), np.arange(20) % 10), "epochs": 1, "test_samples": 0}
    tuned = robench.train(from_="robustbench:Rice2020Overfitting", norm="l2", eps=0.5, name="tuned", **options)
    assert tuned.base == L2 == robench.show_model("tuned")[0].architecture
    with pytest.raises(InputError, match="fine-tune it with --from"):
        robench.train(L2, dataset=options["dataset"])


@pytest.mark.parametrize("family", cifar.FAMILIES)
def test_our_own_keys_survive_the_renaming(family):
    """A registered or fine-tuned model is saved with them."""
    entry = next(entry for entry in ENTRIES if entry.network.split()[:1] == [family])
    own = empty_network(replace(entry, network=family + " 10 1" * (" " in entry.network)), 10).state_dict()
    assert FAMILIES[family].converted(own).keys() == own.keys()


def test_deepminds_layer_names_and_padding():
    network = FAMILIES["silu-wrn"].build(10, 10, 2)
    theirs = ["init_conv.weight", "layer.1.block.0.shortcut.weight", "layer.2.block.0.conv_1.weight", "logits.bias"]
    ours = ["conv1.weight", "layer2.0.shortcut.0.weight", "layer3.0.conv2.weight", "fc.bias"]
    assert list(FAMILIES["silu-wrn"].converted(dict.fromkeys(theirs, torch.zeros(1)))) == ours
    strided, x = network.layer2[0].conv1, torch.rand(1, 32, 4, 4)
    assert torch.allclose(strided(x)[0, :, 0, 0], (strided.weight * x[..., :3, :3]).sum((1, 2, 3)), atol=1e-5)


def test_wongs_imagenet_model_crops_without_resizing():
    photograph = np.array(Image.fromarray(X[0]).resize((400, 300)))
    cropped = _transform(choose_entry("Wong2020Fast@imagenet")).apply(photograph[None])[0]
    assert np.array_equal(cropped, photograph[6:294, 56:344])


def test_clean_accuracy_is_held_to_the_published_value_on_its_own_images(monkeypatch):
    keep(LINF, state())
    test_set = from_arrays(np.tile(X, (1000, 1, 1, 1)), np.arange(10_000) % 10)
    with pytest.raises(InputError, match="near chance"):
        load_model_and_data(LINF, dataset=test_set)
    monkeypatch.setattr(official_sets, "CIFAR10_SOURCE_FINGERPRINT", test_set.source_fingerprint)
    with pytest.raises(InputError, match="far from the published 85%"):
        load_model_and_data(LINF, dataset=test_set)
    assert load_model_and_data(LINF, dataset=test_set, samples=4, allow_low_accuracy=True).expected_card is None


def test_weights_are_downloaded_once(server):
    server.content, server.as_file = as_bytes(state()), True
    assert all(has(load_published(LINF, None)[0].network, state()) for _ in range(2))
    assert server.asked == [f"/{choose_entry(LINF).weights[0]}"]


@pytest.mark.parametrize(
    ("content", "as_file", "cause"),
    [
        (QUOTA_PAGE, False, "Google Drive: Too many users"),
        (QUOTA_PAGE, True, "it holds a web page"),
        (as_bytes(state())[:-100], True, "damaged or cut short"),
    ],
    ids=["quota", "page", "truncated"],
)
def test_a_bad_download_is_never_kept(server, home, content, as_file, cause):
    server.content, server.as_file = content, as_file
    target = home / "robustbench/cifar10/Linf/Rice2020Overfitting.pt"
    with pytest.raises(InputError, match=cause) as refusal:
        load_published(LINF, None)
    assert f"open {choose_entry(LINF).weights[0]} in a browser and save the file as {target}" in str(refusal.value)
    assert not list(home.rglob("*.pt"))
    server.content, server.as_file = as_bytes(state()), True
    assert has(load_published(LINF, None)[0].network, state())


def test_a_quota_page_in_robustbenchs_folder_is_named_and_left(server, cli):
    page = keep(LINF, QUOTA_PAGE)
    server.content, server.as_file = as_bytes(state()), True
    np.savez("images.npz", x=X, y=np.arange(10))
    ran = cli("models", "add", "mine", "--model", LINF, "--dataset", "images.npz", "--allow-low-accuracy")
    assert ran.status == 0 and f"{page} is not a checkpoint: it holds a web page" in ran.err
    assert page.read_bytes() == QUOTA_PAGE


def test_entries_are_listed_and_shown(cli):
    rows = cli("models", "list", "--published", "--dataset", "CIFAR-100", "--format", "json").rows
    assert [row["spec"] for row in rows] == [entry.spec for entry in ENTRIES if entry.dataset == "cifar100"]
    assert "cannot be loaded" in cli("models", "list", "--published").out
    assert cli("models", "show", "robustbench:Ding2020MMA").out.count("CC-BY-NC-SA-4.0") == 2
