"""Runs sieve against published defences, each applied to one undefended or adversarially trained network.

    python benchmarks/defences.py MODEL DATA --eps 4/255 [--samples 100] [NAME ...]

MODEL is file.py:function, for a ReLU network on pixels in [0, 1]. DATA is an .npz with uint8 images `x`, channels last,
and labels `y`. The baseline for each defence is a transfer attack: sieve's and PGD's examples for the network without
the defence are scored with the defence, and the worst case per image counts.
"""

import argparse
import copy
import io
import runpy
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

import robench
from robench.attacks.findings import Finding


class Around(nn.Module):
    def __init__(self, function: Callable[[nn.Module, Tensor], Tensor], inner: nn.Module) -> None:
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self.inner, x)


def before(function: Callable[[Tensor], Tensor]) -> Callable[[nn.Module], nn.Module]:
    return lambda model: Around(lambda net, x: net(function(x)), model)


def after(function: Callable[[Tensor], Tensor]) -> Callable[[nn.Module], nn.Module]:
    return lambda model: Around(lambda net, x: function(net(x)), model)


def hidden(function: Callable[[Tensor], Tensor]) -> Callable[[nn.Module], nn.Module]:
    """A defence that applies `function` to the input of the last linear layer."""

    def defend(model: nn.Module) -> nn.Module:
        model = copy.deepcopy(model)
        last = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
        last.register_forward_pre_hook(lambda module, inputs: function(inputs[0]))
        return model

    return defend


def jpeg(x: Tensor) -> Tensor:
    images = []
    for pixels in (x.detach() * 255).round().byte().permute(0, 2, 3, 1).numpy():
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=75)
        images.append(np.array(Image.open(file)))
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous() / 255


def median(x: Tensor) -> Tensor:
    windows = functional.pad(x, (1, 1, 1, 1), "reflect").unfold(2, 3, 1).unfold(3, 3, 1)
    return windows.flatten(4).median(4).values


def total_variation(x: Tensor) -> Tensor:
    with torch.enable_grad():
        smooth = x.detach()
        for _ in range(3):
            smooth.requires_grad_()
            variation = smooth.diff(dim=2).abs().sum() + smooth.diff(dim=3).abs().sum()
            smooth = (smooth - 0.003 * torch.autograd.grad(variation, smooth)[0]).detach()
    return smooth


def winners_take_all(h: Tensor) -> Tensor:
    return h * (h >= h.topk(h.shape[1] // 8).values[:, -1:])


def stochastic_pruning(h: Tensor) -> Tensor:
    kept = 1 - (1 - h.abs() / h.abs().sum(1, keepdim=True).clamp_min(1e-9)) ** h.shape[1]
    return h * (torch.rand_like(h) < kept) / kept.clamp_min(1e-9)


def reversed_margin(z: Tensor) -> Tensor:
    """Keeps the prediction, but makes the margin piecewise decreasing in the true margin."""
    (best, second), top = z.topk(2).values.unbind(1), functional.one_hot(z.argmax(1), z.shape[1])
    lead = best - second
    return z + top * (2 * (lead / 2).floor() + 2 - lead % 2 - lead)[:, None]


def shifted(net: nn.Module, x: Tensor) -> Tensor:
    return torch.stack([net(one) for one in (x, x.flip(3), x.roll(1, 2))])


def vote(net: nn.Module, x: Tensor) -> Tensor:
    scores = shifted(net, x)
    return functional.one_hot(scores.argmax(2), scores.shape[2]).float().mean(0)


DEFENCES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "jpeg": before(jpeg),
    "bit-depth": before(lambda x: ((x * 255).byte() >> 3 << 3) / 255),
    "straight-through": before(lambda x: x + ((x * 15).round() / 15 - x).detach()),
    "thermometer": before(lambda x: (x[..., None] > (torch.arange(16) + 0.5) / 16).float().mean(-1)),
    "soft-stairs": before(lambda x: x - torch.sin(64 * torch.pi * x) / (64 * torch.pi)),
    "steep-sigmoids": before(lambda x: (4000 * (x[..., None] - (torch.arange(16) + 0.5) / 16)).sigmoid().mean(-1)),
    "steep-clamps": before(lambda x: (1000 * (x[..., None] - (torch.arange(16) + 0.5) / 16)).clamp(0, 1).mean(-1)),
    "ripple": before(lambda x: x + 1e-3 * torch.sin(1e4 * x)),
    "median": before(median),
    "total-variation": before(total_variation),
    "noise": before(lambda x: x + 0.03 * torch.randn_like(x)),
    "winners-take-all": hidden(winners_take_all),
    "stochastic-pruning": hidden(stochastic_pruning),
    "distillation": after(lambda z: (100 * z).softmax(1)),
    "reversed-margin": after(reversed_margin),
    "sine": after(lambda z: z * (2 + torch.sin(20 * z.amax(1, keepdim=True)))),
    "test-time-augmentation": lambda model: Around(lambda net, x: shifted(net, x).softmax(2).mean(0), model),
    "vote": lambda model: Around(vote, model),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=[])
    parser.add_argument("--eps", required=True)
    parser.add_argument("--samples", type=int, default=100)
    arguments = parser.parse_intermixed_args()
    file, _, function = arguments.model.rpartition(":")
    model = runpy.run_path(file)[function]().eval()
    with np.load(arguments.data) as stored:
        data = stored["x"][: arguments.samples], stored["y"][: arguments.samples]
    options = {"dataset": data, "eps": arguments.eps, "store": False, "allow_low_accuracy": True}
    with tempfile.TemporaryDirectory() as folder:
        arrays = [data[0] / 255]
        for attack in ("torchattacks:PGD:steps=50", "sieve"):
            (bare,) = robench.attack(model, attack=attack, save_adversarial=Path(folder, "bare.npz"), **options)
            arrays.append(np.load(Path(folder, "bare.npz"))["x"])
    images = [torch.tensor(one).float().permute(0, 3, 1, 2).contiguous() for one in arrays]
    labels = torch.tensor(data[1]).long()
    print(f"The bare network keeps {bare.robust_correct}")
    for name in arguments.names or DEFENCES:
        defended = DEFENCES[name](model)
        (row,) = robench.attack(defended, **options)
        repeats = 32 if Finding.RANDOM.value in row.findings else 1
        right = [torch.stack([defended(x).argmax(1) == labels for _ in range(repeats)]).float().mean(0) for x in images]
        transfer = float(torch.stack(right).amin(0).sum())
        print(
            f"{name:24} transfer {transfer:3.0f}  sieve {row.robust_correct:3} {row.verdict:8}",
            f"{row.seconds:5.1f} s",
            *(Finding(sentence).name for sentence in row.findings),
            flush=True,
        )


if __name__ == "__main__":
    main()
