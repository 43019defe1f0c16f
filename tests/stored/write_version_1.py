"""Writes `v1/`: what commit 15cabe7 stores, which is version 1 of every format.

It is a record of how those files were made, and runs on that commit alone. From the repository's root:

    mkdir ../version-1 && git archive 15cabe7 | tar -x -C ../version-1
    PYTHONPATH=../version-1 OMP_NUM_THREADS=1 python tests/stored/write_version_1.py

It needs timm, and no network. `project/` holds its inputs. A test that fails on `v1/` is no reason to write it again.
"""

import gzip
import json
import os
import runpy
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import robench

HERE = Path(__file__).resolve().parent
PLACEHOLDER = "/STORED"
MINE = {"weights": "linear.safetensors", "mean": 0.25, "std": 0.5}
BOARD = {"eps": 0.1, "samples": 40}


def write_json(path, value):
    Path(path).write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def dumped(rows):
    return [row.model_dump(mode="json") for row in rows]


def write_models():
    digits = load_digits()
    fitted = LogisticRegression(max_iter=500).fit((digits.data / 16 - 0.25) / 0.5, digits.target)
    state = {"1.weight": fitted.coef_, "1.bias": fitted.intercept_}
    save_file({key: torch.tensor(value).float().contiguous() for key, value in state.items()}, MINE["weights"])
    robench.add_model("mine", "nets.py:linear", dataset="digits", **MINE)
    # As the study trains it, so that one weights file serves both.
    robench.train("wrn-10-1", "digits", name="trained", image_size=8, epochs=8, shift=0, store_as="float16")
    robench.run("study.yaml")


def write_results():
    robench.attack("mine", attack=["sieve", "fgsm"], per_class=True, calibration=True, **BOARD)
    robench.attack("mine", attack="pgd", steps=5, target=3, norm="l2", eps=0.5, samples=40)
    robench.attack("trained", attack="pgd", steps=5, **BOARD)
    robench.attack("nets.py:linear", attack="fgsm", eps=0.05, samples=40, **MINE)
    for seed in range(3):
        robench.attack("nets.py:Noisy", seed=seed, **BOARD, **MINE)
    # The zoo's entries for the digits are trained at first use, to other weights on each processor.
    robench.attack("small-cnn@cifar10", dataset="digits", attack="fgsm", eps=0.01, samples=8, allow_low_accuracy=True)
    robench.transfer_matrix(["mine", "trained"], steps=3, **BOARD)
    standings = dumped(robench.leaderboard())
    for row in standings:
        row["transfers"] = [cell["source"] for cell in row["transfers"]]
    return standings


def write_examples():
    scores = {}
    for name, samples, eps in (("examples.npz", 40, 0.2), ("examples", 8, 0.1)):
        options = {"attack": "fgsm", "store": False}
        robench.attack("mine", eps=eps, samples=samples, save_adversarial=name, **options)
        (row,) = dumped(robench.attack("mine", dataset=name, eps=0, **options))
        scores[name] = {key: row[key] for key in ("samples", "clean_correct", "clean_bits", "data_fingerprint")}
    return scores


def write_detector():
    command = "detect --model mine --image-size 8 --eps 0.2 --steps 3 --save-detector detector.json"
    try:
        import_module("robench.cli").main(command.split())
    except SystemExit as stop:
        assert not stop.code
    digits = load_digits()
    for place in range(4):
        (folder := Path("pictures", str(digits.target[place]))).mkdir(parents=True)
        Image.fromarray((digits.images[place] * 255 / 16).astype(np.uint8)).save(folder / f"{place}.png")
    return {name: dumped(robench.apply_detector("detector.json", name)) for name in ("examples", "pictures")}


def write_checksums():
    exact, nets = runpy.run_path("exact.py"), runpy.run_path("nets.py")
    architectures = import_module("robench.models.architectures")
    x, y = exact["images"]()
    np.savez("images.npz", x=x, y=y)
    networks = {name: nets[name]() for name in ("linear", "any_size", "Own")}
    colour = {"dataset": "images.npz"}
    cases = {}
    for name in (*architectures.ARCHITECTURES, "preact-resnet18:shortcut=raw", "substitution:frequencies=highest"):
        name = "wrn-16-2" if name == "wideresnet" else name
        size = 8 if name.startswith(("cifar", "preact", "wrn")) else 32
        networks[name] = architectures.build_architecture(name, classes=10, channels=3, size=size)
        cases[name] = name, {"arch": name, "image_size": size, "samples": 1, **colour}
    networks["torchvision"] = torchvision.models.shufflenet_v2_x0_5(num_classes=10)
    networks["timm"] = timm.create_model("test_resnet", num_classes=10)
    small = {"model": "nets.py:any_size", **colour}
    cases |= {
        "torchvision": ("torchvision", {"model": "torchvision:shufflenet_v2_x0_5", **colour}),
        "timm": ("timm", {"model": "timm:test_resnet.r160_in1k", **colour}),
        "factory": ("linear", {"model": "nets.py:linear"}),
        "own class": ("Own", {"model": "nets.py:Own"}),
        "module in memory": ("linear", {"model": "linear"}),
        "own module in memory": ("Own", {"model": "Own"}),
        "mean and std": ("any_size", small | {"mean": [0.49, 0.48, 0.45], "std": [0.25, 0.24, 0.26]}),
        "std alone": ("any_size", small | {"std": "1/255"}),
        "size": ("any_size", small | {"image_size": "16x24"}),
        "size and crop": ("any_size", small | {"image_size": 16, "crop": 0.875}),
        "stretched": ("any_size", small | {"image_size": 16, "crop": "none"}),
        "all digits": ("linear", {"model": "nets.py:linear", "samples": None}),
        "all arrays": ("any_size", small | {"samples": None}),
        "folder": ("any_size", small | {"dataset": "pictures", "samples": None}),
    }
    shapes = {
        name: {key: list(tensor.shape) for key, tensor in network.state_dict().items()}
        for name, network in networks.items()
    }
    pinned = {}
    for name, (network, options) in cases.items():
        options = {"samples": 2} | options
        torch.save(exact["weights"](shapes[network]), "exact.pth")
        given = options | ({"model": nets[options["model"]]()} if "in memory" in name else {})
        (row,) = robench.attack(
            **given, weights="exact.pth", attack="fgsm", eps=0, allow_low_accuracy=True, store=False
        )
        pinned[name] = {"network": network, "options": options}
        pinned[name] |= row.model_dump(include={"model_checksum", "data_fingerprint"})
    for scratch in ("exact.pth", "images.npz"):
        Path(scratch).unlink()
    return pinned, shapes


def keep(root, target):
    """Copies what was written, with the placeholder for `root`. Weights that several cards share are kept once."""
    shutil.rmtree(target, ignore_errors=True)
    weights = set()
    for path in sorted(path for path in root.rglob("*") if path.is_file()):
        relative = path.relative_to(root)
        is_input = (HERE / relative).exists()
        is_cache = relative.parts[:2] == ("home", "studies") or any(part[0] == "." for part in relative.parts)
        if is_input or is_cache or path.name in weights:
            continue
        content = path.read_bytes()
        if path.suffix in (".json", ".yaml"):
            content = content.replace(bytes(root), PLACEHOLDER.encode())
        elif path.suffix == ".safetensors":
            weights.add(path.name)
        assert bytes(root) not in content, relative
        (target / relative).parent.mkdir(parents=True, exist_ok=True)
        (target / relative).write_bytes(content)


def main():
    if Path(robench.__file__).resolve().is_relative_to(HERE.parents[1]):
        sys.exit("Put a checkout of 15cabe7 on PYTHONPATH.")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        shutil.copytree(HERE / "project", root / "project", ignore=shutil.ignore_patterns("__pycache__"))
        os.chdir(root / "project")
        os.environ["ROBENCH_HOME"] = str(root / "home")
        os.environ.pop("ROBENCH_DATA", None)
        versions = {"python": sys.version, "torch": torch.__version__, "timm": timm.__version__}
        expected = {"versions": {name: ".".join(text.split(".")[:2]) for name, text in versions.items()}}
        write_models()
        expected |= {"leaderboard": write_results(), "examples": write_examples(), "verdicts": write_detector()}
        robench.run("suite.yaml", update_baselines=True, store=False)
        pinned, shapes = write_checksums()
        write_json(root / "expected.json", expected)
        write_json(root / "checksums.json", pinned)
        (root / "shapes.json.gz").write_bytes(gzip.compress(json.dumps(shapes).encode(), mtime=0))
        os.chdir(HERE)
        keep(root, HERE / "v1")


if __name__ == "__main__":
    main()
