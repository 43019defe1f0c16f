"""Times an attack beside its peer on any model and data set, and compares them image by image.

    python benchmarks/attack.py sieve --model nets.py:build --dataset cifar10 --eps 8/255 --samples 1000
    python benchmarks/attack.py pgd --model sf-resnet18 --eps 0.01
    python benchmarks/attack.py curve --model sf-resnet18 --eps 1/255,2/255,4/255,8/255

The peer of sieve is the reference AutoAttack, that of pgd is torchattacks.PGD with 100 steps of ε/4, and that of a
curve is sieve at each ε in turn. Each side has a process of its own. Imports and loading the model are not timed.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from robench.api.attack import attack
from robench.api.subjects import load_subject
from robench.quantities import listed, parse_number
from robench.results.attack import unpack_bits
from robench.runtime.device import pick_device


def source(args):
    return {key: getattr(args, key) for key in ("dataset", "data_root", "samples", "weights", "mean", "std")}


def run_robench(args, name, radii):
    rows = []
    for eps in radii:
        rows += attack(
            args.model, eps=eps, norm=args.norm, attack=name, device=args.device, store=False, **source(args)
        )
    passes = [sum(getattr(row, kind) for row in rows) for kind in ("forward_passes", "backward_passes")]
    return (
        sum(row.seconds for row in rows),
        unpack_bits(rows[-1].robust_bits, rows[-1].samples),
        passes,
        rows[-1].verdict,
    )


def run_peer(args, name):
    import pyautoattack
    import torchattacks

    device, eps = pick_device(args.device), parse_number(args.eps, "--eps")
    subject = load_subject(args.model, device=device, **source(args))
    model, labels = subject.classifier.to(device).eval(), subject.images.labels.to(device)
    clean = subject.images.read(slice(None)).to(device)
    passes = [0, 0]

    def count(module, inputs, scores):
        passes[0] += len(scores)
        if scores.requires_grad:
            scores.register_hook(lambda gradient: passes.__setitem__(1, passes[1] + len(gradient)))

    model.register_forward_hook(count)
    started = time.perf_counter()
    if name == "AutoAttack":
        reference = pyautoattack.AutoAttack(model, norm=args.norm.capitalize(), eps=eps, seed=0, device=device)
        attacked, _ = reference.run_standard_evaluation(clean, labels, batch_size=args.peer_batch_size)
    else:
        pgd = (torchattacks.PGD if args.norm == "linf" else torchattacks.PGDL2)(model, eps, eps / 4, 100)
        attacked = torch.cat(list(map(pgd, clean.split(args.peer_batch_size), labels.split(args.peer_batch_size))))
    with torch.no_grad():
        before, after = (torch.cat([model(x) for x in xs.split(args.peer_batch_size)]) for xs in (clean, attacked))
    standing = ((before.argmax(1) == labels) & (after.argmax(1) == labels)).cpu().numpy()
    return time.perf_counter() - started, standing, passes, ""


def with_peak_memory(run, *arguments):
    return *run(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def report(name, run, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        seconds, standing, passes, verdict, memory = process.submit(with_peak_memory, run, *arguments).result()
    count = len(standing)
    cost = f"{passes[0] / count:.0f}+{passes[1] / count:.0f} passes an image, {memory:.0f} MB"
    print(f"{name}: {standing.sum()} of {count} stand, {seconds:.2f} s, {cost} {verdict}", flush=True)
    return seconds, standing


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["sieve", "pgd", "curve"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--eps", required=True)
    parser.add_argument("--norm", default="linf", choices=["linf", "l2"])
    parser.add_argument("--samples", type=int)
    parser.add_argument("--peer-batch-size", type=int, default=250)
    for name in ("--dataset", "--data-root", "--weights", "--mean", "--std", "--device"):
        parser.add_argument(name)
    args = parser.parse_args()

    seconds, ours = report(args.what, run_robench, args, "pgd" if args.what == "pgd" else "sieve", [args.eps])
    if args.what == "curve":
        peer_seconds, _ = report("separate runs", run_robench, args, "sieve", listed(args.eps))
        print(f"The curve costs {seconds / peer_seconds:.0%} of the separate runs.")
        return
    peer = "AutoAttack" if args.what == "sieve" else "torchattacks.PGD"
    peer_seconds, theirs = report(peer, run_peer, args, peer)
    print(
        f"{peer_seconds / seconds:.1f}x sooner. Only {peer} broke {(ours & ~theirs).sum()}; "
        f"only {args.what} broke {(theirs & ~ours).sum()}."
    )


if __name__ == "__main__":
    main()
