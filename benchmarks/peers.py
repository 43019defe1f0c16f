"""Each command as one would write it without robench: another package's attack in a plain loop, in float32.

robench is imported only to load a registered model, an architecture or a recipe.
"""

import io
import os
import runpy
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, random_split

Report = dict[str, Any]
SIDE = 224
STUDY_STEPS, CW_SEARCHES = 20, 7


@dataclass
class Job:
    """The package to attack with, and the arguments that robench gets for the same job."""

    package: str
    dataset: str
    model: str = ""
    attack: str = "sieve"
    norm: str = "linf"
    eps: str = "8/255"
    steps: int = 100
    samples: int = 0
    arch: str = ""
    from_: str = ""
    test_samples: int = 0
    recipe: str = ""
    epochs: int = 1
    image_size: int = SIDE
    name: str = ""
    replace: bool = False
    suite: str = ""
    device: str = "cuda" if torch.cuda.is_available() else "cpu"

    @property
    def radii(self) -> list[float]:
        fractions = (eps.partition("/") for eps in self.eps.split(","))
        return [float(above) / float(below or 1) for above, _, below in fractions]

    def models(self) -> list[nn.Module]:
        return [load_model(spec).to(self.device).eval().requires_grad_(False) for spec in self.model.split(",")]

    def batches(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Uses the batch sizes at which these loops ran fastest."""
        large, small = (256, 1000) if self.device != "cpu" else (16, 250)
        if Path(self.dataset).is_dir():
            batches = DataLoader(_folder(self.dataset, self._preprocessing()), large, num_workers=os.cpu_count() or 1)
        else:
            x, y = _arrays(self.dataset)
            size = large if x.shape[2] >= SIDE else small
            batches = zip((part / 255 for part in x.split(size)), y.split(size), strict=True)
        return ((x.to(self.device), y.to(self.device)) for x, y in batches)

    def _preprocessing(self) -> list[Any]:
        import timm
        from torchvision import transforms

        config = timm.get_pretrained_cfg(self.model.removeprefix("timm:"))
        resize = transforms.Resize(int(SIDE / config.crop_pct), transforms.InterpolationMode(config.interpolation))
        return [resize, transforms.CenterCrop(SIDE)]


def load_model(spec: str) -> nn.Module:
    where, _, name = spec.rpartition(":")
    if where == "timm":
        import timm
        from torchvision.transforms import Normalize

        network = timm.create_model(name, pretrained=True)
        return nn.Sequential(Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]), network)
    if where:
        return runpy.run_path(where)[name]()
    from robench.loading.registered import load_registered

    return load_registered(spec)[1]


def _arrays(path: str) -> tuple[Tensor, Tensor]:
    with np.load(path) as arrays:
        return torch.from_numpy(arrays["x"]).permute(0, 3, 1, 2).contiguous(), torch.from_numpy(arrays["y"])


def _folder(path: str, steps: list[Any]) -> Any:
    from torchvision import datasets, transforms

    folder = datasets.ImageFolder(path, transforms.Compose([*steps, transforms.ToTensor()]))
    folder.target_transform = [int(name) for name in folder.classes].__getitem__
    return folder


@torch.no_grad()
def _right(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return model(x).argmax(1) == y


def _examples(package: str, name: str, model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> Tensor:
    """L∞ attacks take steps of ε/4, and cw-l2 takes as many binary search steps as robench's."""
    steps, size, random = (1, 1.0, False) if name == "fgsm" else (steps, 0.25, True)
    if package == "torchattacks":
        import torchattacks

        if name == "cw":
            return torchattacks.UPGD(model, eps, eps * size, steps, random, "margin", decay=0)(x, y)
        return torchattacks.PGD(model, eps, eps * size, steps, random)(x, y)
    if package == "foolbox":
        import foolbox

        wrapped = foolbox.PyTorchModel(model, (0, 1), x.device)
        if name == "cw-l2":
            return foolbox.attacks.L2CarliniWagnerAttack(CW_SEARCHES, steps).run(wrapped, x, y)
        return foolbox.attacks.LinfPGD(rel_stepsize=size, steps=steps, random_start=random).run(
            wrapped, x, y, epsilon=eps
        )
    from adv_lib import attacks

    if name == "cw-l2":
        return attacks.carlini_wagner_l2(model, x, y, binary_search_steps=CW_SEARCHES, max_iterations=steps)
    # adv-lib does not evaluate its final iterate, so it gets one more step.
    return attacks.pgd_linf(model, x, y, eps, steps=steps + 1, random_init=random, relative_step_size=size)


def attack(job: Job) -> Report:
    """Attacks only correctly classified images. In place of sieve, every package but AutoAttack runs its PGD."""
    (model,), passes = job.models(), [0, 0]

    def count(module: nn.Module, inputs: Any, scores: Tensor) -> None:
        passes[0] += len(scores)
        if scores.requires_grad:
            scores.register_hook(lambda gradient: passes.__setitem__(1, passes[1] + len(gradient)))

    def attacked(x: Tensor, y: Tensor, eps: float) -> Tensor:
        if job.package != "autoattack":
            return _examples(job.package, job.attack, model, x, y, eps, job.steps)
        import pyautoattack

        reference = pyautoattack.AutoAttack(model, norm=job.norm.capitalize(), eps=eps, seed=0, device=job.device)
        return reference.run_standard_evaluation(x, y, batch_size=len(x))[0]

    model.register_forward_hook(count)
    started, by_eps, distances = time.perf_counter(), {eps: [] for eps in job.radii}, []

    for x, y in job.batches():
        right = _right(model, x, y)
        for eps, robust in by_eps.items():
            survives = right.clone()
            if right.any():
                found = attacked(x[right], y[right], eps).detach()
                distance = (found - x[right]).flatten(1).norm(2 if job.norm == "l2" else torch.inf, 1)
                broken = ~_right(model, found, y[right]) & (distance <= eps * 1.0001)
                survives[right] = ~broken
                distances += distance[broken].tolist()
            robust += survives.tolist()
    return {
        "outcome": [sum(robust) for robust in by_eps.values()],
        "robust": robust,
        "passes": passes,
        "attack_seconds": time.perf_counter() - started,
        "median_distance": float(np.median(distances)) if distances else None,
    }


def run(job: Job) -> Report:
    report = attack(job)
    assert report["outcome"][0] >= 0.01 * len(report["robust"])
    return report


def add_model(job: Job) -> Report:
    (model,) = job.models()
    accuracy = torch.cat([_right(model, x, y) for x, y in job.batches()]).float().mean().item()
    torch.save(model.state_dict(), Path(job.dataset).with_name("added.pt"))
    return {"outcome": [accuracy]}


def transfer_matrix(job: Job) -> Report:
    models = job.models()
    cells = torch.zeros(len(models), len(models), dtype=torch.int64)
    for x, y in job.batches():
        clean = [_right(model, x, y) for model in models]
        for source, row in zip(models, cells, strict=True):
            found = _examples(job.package, "pgd", source, x, y, job.radii[0], STUDY_STEPS)
            row += torch.tensor([(_right(one, found, y) & was).sum() for one, was in zip(models, clean, strict=True)])
    return {"outcome": cells.flatten().tolist()}


def detect(job: Job) -> Report:
    """Fits a decision tree on half of the images. Tests it on the rest, two unseen attacks and harmless changes."""
    from PIL import Image
    from scipy.fft import dctn
    from sklearn.metrics import roc_auc_score
    from sklearn.tree import DecisionTreeClassifier

    def features(x: Tensor) -> np.ndarray:
        blocks = (255 * x.cpu() - 128).unfold(2, 8, 8).unfold(3, 8, 8).numpy()
        values = dctn(blocks, axes=(4, 5), norm="ortho").reshape(len(x), -1)
        return np.diff([(values < edge).mean(1) for edge in np.linspace(-3, 3, 6)], axis=0).T

    def through_jpeg(image: Tensor) -> Tensor:
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).cpu().numpy()).save(file := io.BytesIO(), "JPEG")
        return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1) / 255

    (model,), (eps,), fitting, testing = job.models(), job.radii, [], []
    for x, y in job.batches():
        found = _examples(job.package, "pgd", model, x, y, eps, STUDY_STEPS)
        _right(model, found, y)
        fitting.append([features(x[::2]), features(found[::2])])
        x, y, found = x[1::2], y[1::2], found[1::2]
        unseen = [
            _examples(job.package, *one)
            for one in (("fgsm", model, x, y, eps, 1), ("pgd", model, x, y, eps / 2, STUDY_STEPS))
        ]
        harmless = [(x + eps * torch.randn_like(x).sign()).clamp(0, 1), torch.stack([*map(through_jpeg, x)])]
        testing.append([*map(features, [x, found, (found * 255).round() / 255, *unseen, *harmless])])
    clean, attacked = np.concatenate(fitting, 1)
    tree = DecisionTreeClassifier(min_samples_leaf=0.05).fit([*clean, *attacked], np.repeat([0, 1], len(clean)))
    scores = [tree.predict_proba(version)[:, 1] for version in np.concatenate(testing, 1)]
    return {"outcome": [roc_auc_score(np.repeat([0, 1], len(scores[0])), np.concatenate(scores[:2]))]}


def spectrum(job: Job) -> Report:
    (model,), seen, parts = job.models(), [], {name: [] for name in ("clean", "fgsm", "pgd", "cw")}
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    for x, y in job.batches():
        for name, features in parts.items():
            found = x if name == "clean" else _examples(job.package, name, model, x, y, job.radii[0], STUDY_STEPS)
            with head.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0])):
                _right(model, found, y)
            features.append(seen.pop().cpu())
    dimensions, alignments = [], []
    for name, features in parts.items():
        centred = torch.cat(features).double()
        centred -= centred.mean(0)
        values, vectors = torch.linalg.eigh(centred.T @ centred)
        if name == "clean":
            directions = vectors
        alignments.append((functional.normalize(centred) @ directions).abs().mean(0))
        dimensions.append(int((values.flip(0).cumsum(0) < 0.9 * values.sum()).sum()) + 1)
    return {"outcome": dimensions[1:]}


def explain(job: Job) -> Report:
    """Grad-CAM at the last block of a timm ResNet or vision transformer."""
    (model,), seen, right = job.models(), [], 0
    layer = model[1].layer4 if hasattr(model[1], "layer4") else model[1].blocks[-1].norm1
    for x, y in job.batches():
        for found in [x, *(_examples(job.package, "pgd", model, x, y, eps, STUDY_STEPS) for eps in job.radii)]:
            with layer.register_forward_hook(lambda module, inputs, output: seen.append(output.requires_grad_())):
                scores = model(found)
            (gradient,) = torch.autograd.grad(scores.amax(1).sum(), maps := seen.pop())
            maps, gradient = (one.flatten(2) if one.ndim == 4 else one[:, 1:].mT for one in (maps, gradient))
            (gradient.mean(2, keepdim=True) * maps).sum(1).relu()
            right += int((scores.argmax(1) == y).sum())
    return {"outcome": [right]}


class _Pictures(Dataset):
    """PIL images augmented one at a time, as torchvision's data sets give them."""

    def __init__(self, path: str, augmentations: list[Any]) -> None:
        from torchvision import transforms

        self.x, self.targets = _arrays(path)
        self.transform = transforms.Compose([transforms.ToPILImage(), *augmentations, transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(self.x[index]), self.targets[index]


def train(job: Job) -> Report:
    """Trains on 80%, validates clean and attacked on 10% after each epoch, saves, and tests on the rest."""
    from torchvision import transforms

    from robench.models.architectures import build_architecture
    from robench.training.recipe import load_recipe

    recipe, eps = load_recipe(job.recipe), job.radii[0]
    crop = transforms.RandomCrop(job.image_size, job.image_size // 8, padding_mode="reflect")
    if Path(job.dataset).is_dir():
        data = _folder(job.dataset, [transforms.Resize(SIDE), transforms.CenterCrop(SIDE), crop])
    else:
        data = _Pictures(job.dataset, [crop])
    training, validation, test = random_split(data, [0.8, 0.1, 0.1])
    validation.indices = validation.indices[: recipe.validation_samples]
    classes = int(max(data.targets)) + 1
    if job.from_:
        model: Any = load_model(job.from_)
        model[-1].reset_classifier(classes)
    else:
        network = build_architecture(job.arch, classes=classes, channels=3, size=job.image_size)
        model = nn.Sequential(transforms.Normalize(0.5, 0.25), network)
    model.to(job.device)
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), recipe.lr, weight_decay=recipe.weight_decay)

    def batches(part: Dataset) -> Iterable[tuple[Tensor, Tensor]]:
        workers = 4 * (job.device != "cpu")
        loader = DataLoader(part, recipe.batch_size, part is training, num_workers=workers, drop_last=part is training)
        return ((x.to(job.device), y.to(job.device)) for x, y in loader)

    for _ in range(job.epochs):
        model.train()
        for x, y in batches(training):
            x = _examples(job.package, "pgd", model, x, y, eps, recipe.steps) if recipe.method == "pgd" else x
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        model.eval()
        for x, y in batches(validation):
            if (right := _right(model, x, y)).any():
                x, y = x[right], y[right]
                _right(model, _examples("torchattacks", "pgd", model, x, y, eps, recipe.validation_steps), y)
        torch.save([model.state_dict(), optimizer.state_dict()], Path(job.dataset).with_name("trained.pt"))
    return {"outcome": [torch.cat([_right(model, x, y) for x, y in batches(test)]).float().mean().item()]}
