"""Tests whether sieve's gradient-masking checks raise a false alarm on any family of ordinary networks.

    python benchmarks/families.py torchvision|timm [NAME ...]

It takes one small model of each family, with random weights, and prints what the checks find.
"""

import argparse
import re
from collections.abc import Iterator

import torch
from torch import nn

from robench.attacks.findings import SUSPECT
from robench.attacks.masking.examine import examine
from robench.runtime.batching import Batcher

MOST_PARAMETERS = 100e6


def create(library: str, name: str) -> tuple[nn.Module, int]:
    """The model and its input size."""
    if library == "torchvision":
        import torchvision

        return torchvision.models.get_model(name), 299 if name == "inception_v3" else 224
    import timm

    model = timm.create_model(name, num_classes=1000)
    return model, model.pretrained_cfg.get("input_size", (224,))[-1]


def smallest_of_each_family(library: str) -> Iterator[str]:
    if library == "torchvision":
        import torchvision

        names = torchvision.models.list_models(torchvision.models)
        families: dict[str, list[str]] = {}
        for name in names:
            families.setdefault(re.sub(r"(_v\d)?[_\d].*", r"\1", name), []).append(name)
        for members in families.values():
            yield min(members, key=lambda one: next(iter(torchvision.models.get_model_weights(one))).meta["num_params"])
        return
    import timm

    for family in timm.list_modules():
        sizes = {}
        for name in timm.list_models(module=family)[:12]:
            try:
                with torch.device("meta"):
                    sizes[name] = sum(one.numel() for one in timm.create_model(name).parameters())
            except (RuntimeError, NotImplementedError):  # some constructors read their own tensors
                sizes[name] = MOST_PARAMETERS
        if sizes and min(sizes.values()) <= MOST_PARAMETERS:
            yield min(sizes, key=sizes.__getitem__)


@torch.no_grad()
def as_if_trained(model: nn.Module, x: torch.Tensor) -> nn.Module:
    """Fills in all-zero weights and batch norm statistics. Without them, a new model would rightly be suspect."""
    for parameter in model.parameters():
        if parameter.ndim > 1 and not parameter.any():
            parameter.normal_(0, 0.02)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = None
    model.train()(x)
    return model.eval().requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", choices=["torchvision", "timm"])
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    alarms = count = 0
    for name in arguments.names or smallest_of_each_family(arguments.library):
        torch.manual_seed(0)
        model, side = create(arguments.library, name)
        x = torch.rand(4, 3, side, side)
        findings = examine(as_if_trained(model, x), x[:2], Batcher(2)).findings
        alarms, count = alarms + bool(findings & SUSPECT), count + 1
        print(f"{name:32} {'suspect' if findings & SUSPECT else 'ok':8}", *sorted(f.name for f in findings), flush=True)
    print(f"{alarms} of {count} are suspect")


if __name__ == "__main__":
    main()
