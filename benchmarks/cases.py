"""What compare.py times: every command, on a small input and on one at least ten times as large."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

NETWORKS = Path(__file__).with_name("networks.py")
HUNDRED = {"model": f"{NETWORKS}:hundred", "dataset": "cifar100"}
RESNET = {"model": "timm:resnet18.a1_in1k", "dataset": "imagenette"}
VIT = {"model": "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", "dataset": "imagenette"}
DIGITS = {"model": "small-cnn@digits,resnet18@digits,sf-resnet18@digits", "dataset": "digits"}
PACKAGES = ("torchattacks", "foolbox", "adv-lib")


@dataclass(frozen=True)
class Case:
    function: str
    """The API function to time. peers.py has a function of the same name."""
    options: dict[str, Any]
    """Its arguments. `samples` is the number of images. The data set is repeated if it has too few."""
    peers: tuple[str, ...] = ("torchattacks",)
    folder: bool = field(default=False, kw_only=True)
    """Whether the images are a folder of 500×375 JPEGs, not one .npz file."""


def sized(source: dict[str, str], samples: int, **options: Any) -> dict[str, Any]:
    return source | {"samples": samples} | options


def training(arch: str, dataset: str, samples: int, recipe: str) -> dict[str, Any]:
    return {"arch": arch, "dataset": dataset, "samples": samples, "recipe": recipe, "epochs": 1}


def fine_tuning(samples: int) -> dict[str, Any]:
    """Without before and after, which is two runs of sieve that the plain loop would not make."""
    run = {"from_": RESNET["model"], "recipe": "finetune", "eps": "1/255", "epochs": 1, "test_samples": 0}
    return run | {"dataset": RESNET["dataset"], "samples": samples}


CURVE = "0.25/255,0.5/255,1/255,2/255"
CW = {"attack": "cw-l2", "norm": "l2", "eps": "0.2"}
PAIR = RESNET | {"model": f"{RESNET['model']},{VIT['model']}"}

# The three packages run their attacks at about the same speed, so only a few small cases time all three.
CASES = {
    "sieve": Case("attack", sized(HUNDRED, 100, eps="1/255"), ("autoattack",)),
    "sieve-large": Case("attack", sized(HUNDRED, 10_000, eps="1/255"), ()),
    "sieve-224": Case("attack", sized(RESNET, 50, eps="0.0005"), ()),
    "curve": Case("attack", sized(HUNDRED, 100, eps=CURVE), (*PACKAGES, "one at a time")),
    "curve-large": Case("attack", sized(HUNDRED, 1000, eps=CURVE), ("torchattacks", "one at a time")),
    "pgd": Case("attack", sized(HUNDRED, 100, attack="pgd", eps="1/255"), PACKAGES),
    "pgd-large": Case("attack", sized(HUNDRED, 2000, attack="pgd", eps="1/255"), ("foolbox",)),
    "pgd-224": Case("attack", sized(RESNET, 10, attack="pgd", eps="0.0005")),
    "pgd-vit": Case("attack", sized(VIT, 10, attack="pgd", eps="0.001")),
    "fgsm": Case("attack", sized(HUNDRED, 100, attack="fgsm", eps="1/255"), PACKAGES),
    "fgsm-large": Case("attack", sized(RESNET, 1000, attack="fgsm", eps="0.0005"), folder=True),
    "cw-l2": Case("attack", sized(HUNDRED, 100, **CW), ("foolbox", "adv-lib")),
    "cw-l2-large": Case("attack", sized(HUNDRED, 1000, **CW), ("foolbox",)),
    "train": Case("train", training("resnet18", "digits", 1400, "standard"), ("loop",)),
    "train-large": Case("train", training("small-cnn", "cifar10", 20_000, "standard"), ("loop",)),
    "train-pgd": Case("train", training("cifar-resnet18", "cifar10", 320, "pgd-at")),
    "train-224": Case("train", training("resnet18", "imagenette", 500, "standard"), ("loop",), folder=True),
    "finetune": Case("train", fine_tuning(160), folder=True),
    "finetune-large": Case("train", fine_tuning(1600), folder=True),
    "transfer": Case("transfer_matrix", sized(DIGITS, 359, attack="pgd", eps="8/255")),
    "transfer-large": Case("transfer_matrix", sized(PAIR, 40, attack="pgd", eps="4/255")),
    "detect": Case("detect", sized(HUNDRED, 100, eps="8/255")),
    "detect-large": Case("detect", sized(HUNDRED, 5000, eps="8/255")),
    "spectrum": Case("spectrum", sized(HUNDRED, 100, eps="4/255")),
    "spectrum-large": Case("spectrum", sized(HUNDRED, 5000, eps="4/255")),
    "explain": Case("explain", sized(RESNET, 4, eps="4/255,8/255,16/255")),
    "explain-large": Case("explain", sized(VIT, 40, eps="8/255")),
    "run": Case("run", sized(HUNDRED, 100, attack="pgd", eps="1/255")),
    "run-large": Case("run", sized(HUNDRED, 10_000, attack="pgd", steps=20, eps="1/255")),
    "add": Case("add_model", sized(HUNDRED, 100), ("loop",)),
    "add-large": Case("add_model", sized(RESNET, 2000), ("loop",), folder=True),
    "list": Case("list_models", sized(HUNDRED, 10), ("loop",)),
    "list-large": Case("list_models", sized(HUNDRED, 500), ("loop",)),
    "leaderboard": Case("leaderboard", sized(HUNDRED, 10), ("loop",)),
    "leaderboard-large": Case("leaderboard", sized(HUNDRED, 500), ("loop",)),
}
