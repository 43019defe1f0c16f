"""The success and cost of transfer attacks, beside those of TransferAttack, whose loops are plain float32 PyTorch.

    python benchmarks/transfer.py --dataset imagenette --samples 1000 --device cuda --peer TransferAttack

`--peer` is a clone of github.com/Trustworthy-AI-Group/TransferAttack, which needs pandas. An attack that starts with
`peer:` is its own, with its own parameters, as in `peer:bsr:num_scale=9`. Both sides attack the same images: those of
the `--samples` that every model classifies correctly. Seconds are CPU time on a CPU, and wall time on a GPU.
"""

import argparse
import sys
import time
from contextlib import ExitStack
from importlib import import_module

import torch

from robench.attacks.base import Problem
from robench.attacks.criterion import Criterion
from robench.attacks.model import AttackModel, Counted, Passes
from robench.attacks.names import parse_attacks
from robench.attacks.threats import parse_threat
from robench.loading.model_and_data import load_model_and_data
from robench.models.factories import parse_arguments
from robench.runtime.allocator import keep_freed_memory
from robench.runtime.seeding import seeded
from robench.runtime.working_copy import working_copy

OURS = ["pgd", "mi-di-ti-fgsm", "affine", "vmi-fgsm", "sia", "bsr", "ops"]
THEIRS = ["peer:vmifgsm", "peer:sia", "peer:bsr", "peer:ops:num_sample_neighbor=4:num_sample_operator=5"]
"""With as many copies as robench's."""


def peer_examples(spec, model, x, labels, eps, batch_size):
    _, name, *parameters = spec.split(":")
    published = import_module("transferattack").load_attack_class(name)
    on_our_model = type(name, (published,), {"load_model": lambda self, _: model})
    attack = on_our_model(None, epsilon=eps, alpha=eps / 10, **parse_arguments(parameters))
    size = max(batch_size // getattr(attack, "num_scale", 1), 1)  # these put all their copies in one batch
    return x + torch.cat([attack(*batch) for batch in zip(x.split(size), labels.split(size), strict=True)])


@torch.no_grad()
def correct(model, x, labels):
    return torch.cat([model(batch).argmax(1) for batch in x.split(16)]) == labels


def clock(device):
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def compare(specs, models, x, labels, threat, seed):
    source = next(iter(models.values()))
    started = clock(x.device)
    ours, theirs = AttackModel(source, x[:8]), Counted(source, Passes())
    ours.grad_fn(Criterion(labels).cross_entropy, threat)
    print(f"{len(x)} images. robench checks and speeds up the source once, in {clock(x.device) - started:.1f} s.")
    print("attack | gradients per image | seconds", *models, sep=" | ")
    for spec in specs:
        passes, started = ours.passes.backward + theirs.passes.backward, clock(x.device)
        with seeded(seed):
            if spec.startswith("peer:"):
                examples = peer_examples(spec, theirs, x, labels, threat.eps, ours.batcher.size)
            else:
                (attack,) = parse_attacks([spec], full_strength=True)
                examples = attack.run(Problem(ours, threat, x, Criterion(labels), torch.empty(0)))
        seconds, passes = clock(x.device) - started, ours.passes.backward + theirs.passes.backward - passes
        assert threat.contains(examples.clamp(0, 1), x).all()
        success = [f"{(~correct(model, examples, labels)).float().mean():.1%}" for model in models.values()]
        print(spec, round(passes / len(x)), f"{seconds:.1f}", *success, sep=" | ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", default="timm:resnet50.a1_in1k")
    parser.add_argument("--targets", nargs="+", default=["hf:google/vit-base-patch16-224"], help="of the source's size")
    parser.add_argument("--attack", nargs="+")
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--eps", default="16/255")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peer")
    given = parser.parse_args()
    keep_freed_memory()  # as the command line does, and for both sides
    specs = given.attack or OURS + (THEIRS if given.peer else [])
    if given.peer:
        sys.path.append(given.peer)
        import_module("transferattack.utils")  # before the clock starts
    options = {"dataset": given.dataset, "samples": given.samples, "device": given.device}
    loaded = {name: load_model_and_data(name, **options) for name in (given.source, *given.targets)}
    images = loaded[given.source].images
    x, labels = images.read(slice(None)).to(given.device), images.labels.to(given.device)
    with ExitStack() as stack:
        models = {name: stack.enter_context(working_copy(one.classifier, given.device)) for name, one in loaded.items()}
        kept = torch.stack([correct(model, x, labels) for model in models.values()]).all(0)
        compare(specs, models, x[kept], labels[kept], parse_threat("linf", given.eps), given.seed)


if __name__ == "__main__":
    main()
