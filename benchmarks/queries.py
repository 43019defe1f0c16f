"""`--access scores` and `--access labels` beside their peers, on the same images with the same budget.

    python benchmarks/queries.py --model small-cnn --surrogate sf-resnet18 --eps 8/255 --samples 40 --queries 1000

Only correctly classified images are attacked. robench's queries and CPU time include its checks and its judge.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from query_peers import PEERS
from torch import Tensor, nn

import robench
from robench.attacks.threats import Threat, parse_threat
from robench.loading.model_and_data import load_model_and_data
from robench.results.statistics import success_curve

Curve = list[tuple[int, float]]


class Counting(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.queries = model, 0

    def forward(self, x: Tensor) -> Tensor:
        self.queries += len(x)
        return self.model(x)


def ours(model: nn.Module, x: Tensor, labels: Tensor, threat: Threat, budget: int, **options: object) -> Curve:
    options |= {"norm": threat.norm, "queries": budget, "device": "cpu", "store": False, "allow_low_accuracy": True}
    (row,) = robench.attack(model, dataset=(x, labels), eps=threat.eps, **options)
    assert row.forward_passes == model.queries <= len(x) * budget
    return row.success_curve


def theirs(
    peer: Callable[..., Tensor], model: nn.Module, x: Tensor, labels: Tensor, threat: Threat, budget: int
) -> Curve:
    return success_curve(peer(model, x, labels, threat, budget).numpy(), budget)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--model", "--eps"):
        parser.add_argument(name, required=True)
    parser.add_argument("--surrogate")
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--norm", default="linf")
    parser.add_argument("--samples", type=int, default=40)
    parser.add_argument("--queries", type=int, default=1000)
    parser.add_argument("--only", default="", help="Run only the lines whose names contain one of these, with commas.")
    given = parser.parse_args()
    torch.set_grad_enabled(False)
    load = partial(load_model_and_data, dataset=given.dataset, device="cpu", allow_low_accuracy=True)
    loaded, threat = load(given.model, samples=3 * given.samples), parse_threat(given.norm, given.eps)
    model, x, labels = loaded.classifier.eval(), loaded.images.read(slice(None)), loaded.images.labels
    correct = (model(x).argmax(1) == labels).nonzero()[:, 0]
    chosen = correct[torch.linspace(0, len(correct) - 1, given.samples).long()]
    runs = {}
    for access in ("scores", "labels"):
        runs |= {f"{access} {peer.__name__}": partial(theirs, peer) for peer in PEERS[access, threat.norm]}
        runs[f"{access} robench"] = partial(ours, access=access)
        if given.surrogate:
            runs[f"{access} surrogate"] = partial(ours, access=access, surrogate=load(given.surrogate).classifier)
    print(f"{given.model}, {threat.key}: images broken of {given.samples}, by queries per image")
    for name, run in runs.items():
        if any(part in name for part in given.only.split(",")):
            torch.manual_seed(0)
            counting, started = Counting(model).eval(), time.process_time()
            curve = run(counting, x[chosen], labels[chosen], threat, given.queries)
            cost = f"{counting.queries / given.samples:5.0f} queries each {time.process_time() - started:6.1f} CPU s"
            print(
                f"{name:22}{cost}  ", *(f"{count}: {share * given.samples:<3.0f}" for count, share in curve), flush=True
            )


if __name__ == "__main__":
    main()
