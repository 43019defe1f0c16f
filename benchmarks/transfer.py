"""Times `transfer_matrix` beside a torchattacks loop that also attacks each source once, with the same steps.

python benchmarks/transfer.py --models small-cnn,resnet18,sf-resnet18
"""

import time
from pathlib import Path
from typing import Any

import torch
import torchattacks
import typer
from tabulate import tabulate

import robench
from robench.api.subjects import load_subject
from robench.quantities import listed, parse_number
from robench.runtime.device import pick_device

PEERS = {"pgd": "PGD", "mi-fgsm": "MIFGSM", "di-fgsm": "DIFGSM"}
BATCH_SIZE = 128


def plain_loop(models: list[str], attack: str, eps: float, steps: int, source: dict[str, Any]) -> list[int]:
    """For each source and target, how many images are right both before and after."""
    subjects = [load_subject(model, **source) for model in models]
    networks = [subject.classifier.eval().to(source["device"]) for subject in subjects]
    x, y = subjects[0].images.read(slice(None)).to(source["device"]), subjects[0].images.labels.to(source["device"])

    @torch.no_grad()
    def right(network: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
        return torch.cat([network(batch).argmax(1) for batch in images.split(BATCH_SIZE)]) == y

    clean, counts = [right(network, x) for network in networks], []
    for network in networks:
        peer = getattr(torchattacks, PEERS[attack])(network, eps=eps, alpha=eps / 4, steps=steps)
        examples = torch.cat([peer(*batch) for batch in zip(x.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True)])
        counts += [int((right(target, examples) & was).sum()) for target, was in zip(networks, clean, strict=True)]
    return counts


def main(
    models: str = "small-cnn,resnet18,sf-resnet18",
    dataset: str | None = None,
    data_root: Path | None = None,
    samples: int | None = None,
    attack: str = "pgd",
    eps: str = "8/255",
    steps: int = 20,
    device: str | None = None,
) -> None:
    names, radius = listed(models), parse_number(eps, "--eps")
    source = {"dataset": dataset, "data_root": data_root, "samples": samples, "device": pick_device(device)}
    for name in names:
        load_subject(name, **source)  # trains what is trained on first use, off the clock

    # The peer goes first, since robench tunes the process's allocator, which would speed the peer up too.
    started = time.perf_counter()
    theirs = plain_loop(names, attack, radius, steps, source)
    halfway = time.perf_counter()
    cells = robench.transfer_matrix(names, eps=radius, attack=attack, steps=steps, store=False, **source)
    peer_seconds, own_seconds = halfway - started, time.perf_counter() - halfway

    rows = [[cell.source, cell.model, cell.robust_correct, count] for cell, count in zip(cells, theirs, strict=True)]
    print(tabulate(rows, ["Source", "Target", "robench", "torchattacks"]))
    print(f"robench {own_seconds:.1f} s, torchattacks {peer_seconds:.1f} s: {peer_seconds / own_seconds:.2f}x sooner")


if __name__ == "__main__":
    typer.run(main)
