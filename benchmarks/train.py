"""Times training beside a plain float32 loop with a DataLoader and torchattacks.PGD, and times what FSR adds.

python benchmarks/train.py --arch cifar-resnet18 --dataset cifar10 --data-root DIR
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torchattacks
import typer
from tabulate import tabulate
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from robench.registry.weights import as_classifier, fresh_network
from robench.runtime.device import pick_device
from robench.training.peers import Peers
from robench.training.plan import Plan, make_plan
from robench.training.recipe import load_recipe
from robench.training.regularisers import top_eigenvalue_sum
from robench.training.trainer import Trainer


class Pictures(Dataset):
    """PIL images augmented one at a time, as torchvision's data sets give them."""

    def __init__(self, plan: Plan) -> None:
        self.pictures = [transforms.ToPILImage()(image) for image in plan.train.read(slice(None))]
        self.labels = plan.train.labels.tolist()
        crop = transforms.RandomCrop(plan.card.size, plan.card.size[0] // 8, padding_mode="reflect")
        self.transform = transforms.Compose([crop, transforms.RandomHorizontalFlip(), transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.pictures[index]), self.labels[index]


def plain_epoch(plan: Plan, device: torch.device) -> Callable[[], object]:
    recipe, workers = plan.recipe, 4 * (device.type == "cuda")
    model = as_classifier(fresh_network(plan.card), plan.card).to(device)
    optimizer = torch.optim.SGD(model.parameters(), recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay)
    attack = torchattacks.PGD(model, recipe.threat.eps, recipe.threat.eps * recipe.step_in_eps, recipe.steps)
    loader = DataLoader(Pictures(plan), recipe.batch_size, True, num_workers=workers, persistent_workers=workers > 0)

    def epoch() -> float:
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            loss = functional.cross_entropy(model(attack(x, y) if recipe.method == "pgd" else x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    return epoch


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The best of `repeats`."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def main(
    arch: str = "cifar-resnet18",
    dataset: str = "digits",
    data_root: Path | None = None,
    device: str | None = None,
    batches: int = typer.Option(1, help="In each timed epoch. Give 50 or more on a GPU."),
    repeats: int = 3,
) -> None:
    where, rows = pick_device(device), []
    plans = {}
    for method in ("standard", "pgd"):
        recipe = load_recipe("pgd-at", {"method": method, "lr": 0.01})
        plans[method] = make_plan(
            "timed", arch, dataset, recipe, samples=batches * recipe.batch_size, data_root=data_root
        )
    # The plain loops go first: robench tunes the process's memory allocator, which would speed them up too.
    theirs = {method: seconds(plain_epoch(plan, where), repeats) for method, plan in plans.items()}
    for method, plan in plans.items():
        trainer = Trainer(plan, Peers(where))
        ours = seconds(partial(trainer.train_epoch, lambda _: None), repeats)
        rows.append([method, len(plan.train) / theirs[method], len(plan.train) / ours, theirs[method] / ours])
    print(tabulate(rows, ["Method", "Plain, images/s", "robench, images/s", "Ratio"], floatfmt=".2f"))

    # Timed by itself, since it is smaller than the noise between two whole steps.
    x = plan.train.read(slice(recipe.batch_size)).to(where)
    features = trainer.network.penultimate(trainer.model.prepare(x)).detach().requires_grad_()
    fsr = seconds(lambda: torch.autograd.grad(top_eigenvalue_sum(features, 1), features)[0].sum().item(), 20)
    print(f"FSR takes {fsr * 1000:.1f} ms, which is {fsr / (ours / batches):.2%} of a PGD-AT step.")


if __name__ == "__main__":
    typer.run(main)
