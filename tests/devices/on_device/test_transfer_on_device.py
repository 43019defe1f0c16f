import torch
from linear import Linear, mid_grey

from robench.attacks.base import Problem
from robench.attacks.criterion import Criterion
from robench.attacks.model import AttackModel
from robench.attacks.names import parse_attacks
from robench.attacks.threats import Linf


def test_the_attacks_on_copies_make_the_same_examples_as_on_the_cpu(device):
    attacks = parse_attacks([f"{name}:copies=3" for name in ("affine", "bsr", "sia", "ops", "vmi-fgsm")], steps=2)

    def examples(where):
        x, labels = (one.to(where) for one in mid_grey(4))
        problem = Problem(AttackModel(Linear().to(where), x, 16), Linf(0.03), x, Criterion(labels), torch.empty(0))
        torch.manual_seed(0)
        return torch.stack([attack.run(problem).cpu() for attack in attacks])

    assert torch.isclose(examples(device), examples("cpu"), atol=1e-6).flatten(1).float().mean(1).min() > 0.95
