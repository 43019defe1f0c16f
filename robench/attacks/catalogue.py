"""The attacks of the torchattacks package, on the unmodified model."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from robench.attacks.foreign import running_foreign
from robench.attacks.job import Attack, Job
from robench.attacks.threats import Threat
from robench.errors import InputError, unknown_name

PREFIX = "torchattacks:"
_SET_BY_ROBENCH = ("model", "eps")


def find_class(name: str) -> Any:
    import torchattacks

    known = {key: kind for key, kind in vars(torchattacks).items() if isinstance(kind, type)}
    for key, kind in known.items():
        if key.lower() == name.lower():
            return kind
    raise unknown_name("torchattacks attack", name, known)


@dataclass(frozen=True)
class Torchattack(Attack):
    name: str
    kind: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    chunk_limit = 250

    @classmethod
    def named(cls, kind: str, given: Mapping[str, Any], shared: Mapping[str, Any]) -> "Torchattack":
        """`given` are this attack's own parameters; `shared` ones apply where it has a parameter of that name."""
        found = find_class(kind)
        accepted = inspect.signature(found).parameters
        for key in given:
            if key in _SET_BY_ROBENCH:
                raise InputError(f"{PREFIX}{kind} takes its {key} from --{key}")
            if key not in accepted:
                raise unknown_name(f"parameter of {PREFIX}{kind}", key, set(accepted) - set(_SET_BY_ROBENCH))
        name = PREFIX + found.__name__ + "".join(f":{key}={value}" for key, value in given.items())
        return cls(name, found.__name__, {key: value for key, value in shared.items() if key in accepted} | dict(given))

    def check(self, threat: Threat, targeted: bool) -> None:
        if threat.norm == "dct":
            raise InputError(f"{self.name} has no --norm dct: use sieve or pgd")

    def run(self, job: Job) -> Tensor:
        kind = find_class(self.kind)
        accepted = inspect.signature(kind).parameters
        told = {
            "eps": job.threat.eps,
            "norm": job.threat.norm.capitalize(),
            "n_classes": job.clean_scores.shape[1],
            "seed": int(torch.randint(2**31, ())),
        }
        if {"alpha", "eps", "steps"} <= set(accepted):
            # Its default step suits its default ε, and at a larger one would never reach the edge.
            told["alpha"] = accepted["alpha"].default * job.threat.eps / accepted["eps"].default
        arguments = {key: value for key, value in told.items() if key in accepted} | dict(self.parameters)
        with running_foreign(self.name, job):
            attack = kind(job.probe.unmodified, **arguments)
            attack.set_device(job.probe.device)
            if job.goal.targets is not None:
                attack.set_mode_targeted_by_label(quiet=True)
            classes = job.goal.labels if job.goal.targets is None else job.goal.targets
            return job.probe.batcher.map(lambda x, y: attack(x, y).detach(), job.origin, classes)
