"""The attacks of the torchattacks package, on the unmodified model.

Each runs only in a norm that it is known to obey: in another it finds nothing that counts, and the model looks robust.
"""

import inspect
import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from robench.attacks.adapters.custom import running_external
from robench.attacks.base import IDLE_SHARE, Attack, Problem
from robench.attacks.findings import Finding
from robench.attacks.threats import Threat, per_image
from robench.errors import InputError, unknown_name
from robench.models.classifier import Function

PREFIX = "torchattacks:"
OVERSHOOT = 1e-3


@dataclass(frozen=True)
class Entry:
    """What an attack really does in torchattacks 3.5.1, which is not always what it declares."""

    norms: tuple[str, ...] = ("linf",)
    radius: str | None = "eps"
    """The parameter that takes ε. An attack without one looks for the smallest perturbation."""
    step: tuple[str, float] | None = None
    """The parameter that is its step size, and the default for it as a share of ε."""
    step_per_pixel: bool = False
    """Every pixel moves by the step size, though ε is a Euclidean length."""
    steps: str = "steps"
    targets: bool = True
    fewest_classes: int = 2
    rgb_only: bool = False
    masks_with_zero: bool = False
    """Its margin loss leaves a class out by zeroing its logit, which goes wrong where logits are negative."""


_QUARTER = ("alpha", 1 / 4)
_LINF_L2 = ("linf", "l2")
_TABLE = {
    "FGSM": Entry(),
    "FFGSM": Entry(step=("alpha", 5 / 4)),
    "BIM PGD EOTPGD PGDRS RFGSM Jitter DIFGSM MIFGSM NIFGSM SINIFGSM VMIFGSM VNIFGSM": Entry(step=_QUARTER),
    "UPGD": Entry(step=_QUARTER, masks_with_zero=True),
    "TPGD": Entry(step=_QUARTER, targets=False),
    "TIFGSM": Entry(step=_QUARTER, rgb_only=True),
    "PIFGSM": Entry(radius="max_epsilon", steps="num_iter_set", targets=False, rgb_only=True),
    "PIFGSMPP": Entry(radius="max_epsilon", steps="num_iter_set", rgb_only=True),
    "SPSA": Entry(step=("lr", 1 / 4), steps="nb_iter"),
    "PGDL2 PGDRSL2": Entry(("l2",), step=("alpha", 1 / 5)),
    "Square": Entry(_LINF_L2),
    # FAB declares L1, where it crashes, and targets, where it returns the clean images.
    "APGD FAB": Entry(_LINF_L2, targets=False),
    "APGDT AutoAttack": Entry(_LINF_L2, targets=False, fewest_classes=4),
    "DeepFool": Entry(("l2",), radius=None, targets=False),
    # CW's own 50 steps of 0.01 jump over a small ball, and stop short of a large one's edge.
    "CW": Entry(("l2",), radius=None, step=("lr", 2 / 5), step_per_pixel=True, masks_with_zero=True),
    "EADEN": Entry(("l2", "l1"), radius=None, masks_with_zero=True),
    "EADL1": Entry(("l1",), radius=None, masks_with_zero=True),
}
_REASONS = {
    "JSMA OnePixel Pixle SparseFool": "is an L0 attack, and robench runs none of the package's",
    "VANILA": "returns the clean images",
    "GN": "adds Gaussian noise, which obeys no radius",
    "MultiAttack": "only wraps other attacks, which --attack takes as a list",
    "LGV": "trains its own surrogate models, and needs their training data",
}
ENTRIES = {kind: entry for kinds, entry in _TABLE.items() for kind in kinds.split()}
REFUSED = {kind: reason for kinds, reason in _REASONS.items() for kind in kinds.split()}

_NORM_NAMES = {"linf": "L∞", "l2": "L2", "l1": "L1"}
_INSTEAD = {"linf": f"{PREFIX}PGD", "l2": f"{PREFIX}PGDL2", "dct": "pgd"}
_SET_BY_OPTION = {"model": "model", "eps": "eps", "max_epsilon": "eps"}
_MUST_EXCEED = {"n_classes": 1} | dict.fromkeys(
    (
        *("steps", "num_iter_set", "nb_iter", "max_iterations", "binary_search_steps", "n_restarts", "n_queries"),
        *("eot_iter", "nb_sample", "m", "N", "alpha", "lr", "delta", "eta", "amplification", "c", "initial_const"),
    ),
    0,
)
"""At these values an attack does not move, and torchattacks does not complain."""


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
    parameters: Mapping[str, Any]
    chunk_limit = 250

    @classmethod
    def named(cls, kind: str, given: Mapping[str, Any], shared: Mapping[str, Any]) -> "Torchattack":
        """`given` are this attack's own parameters; `shared` ones apply where it has a parameter of that name."""
        found = find_class(kind)
        accepted = inspect.signature(found).parameters
        for key, value in given.items():
            if key in _SET_BY_OPTION:
                raise InputError(f"{PREFIX}{kind} takes its {key} from --{_SET_BY_OPTION[key]}")
            if key not in accepted:
                raise unknown_name(f"parameter of {PREFIX}{kind}", key, set(accepted) - set(_SET_BY_OPTION))
            if key in _MUST_EXCEED and isinstance(value, int | float) and value <= _MUST_EXCEED[key]:
                raise InputError(f"{key} of {PREFIX}{kind} must be more than {_MUST_EXCEED[key]}, not {value}")
        entry = ENTRIES.get(found.__name__, Entry())
        step_size = entry.step[0] if entry.step else "alpha"
        own_names = {"steps": entry.steps, "step_size": step_size, "restarts": "n_restarts"}
        shared = {own_names.get(key, key): value for key, value in shared.items()}
        name = PREFIX + found.__name__ + "".join(f":{key}={value}" for key, value in given.items())
        return cls(name, found.__name__, {key: value for key, value in shared.items() if key in accepted} | dict(given))

    @property
    def returns_failures(self) -> bool:  # type: ignore[override]
        entry = ENTRIES[self.kind]
        return bool(entry.step) and bool(entry.radius)

    def check(self, threat: Threat, targeted: bool) -> None:
        instead = _INSTEAD.get(threat.norm, "sieve")
        if self.kind not in ENTRIES:
            reason = REFUSED.get(self.kind, "is new to robench, which does not know its norm or radius")
            raise InputError(f"{self.name} {reason}: use {instead}")
        entry = ENTRIES[self.kind]
        if threat.norm not in entry.norms:
            raise InputError(
                f"{self.name} is an {' or '.join(_NORM_NAMES[norm] for norm in entry.norms)} attack: "
                f"use --norm {' or '.join(entry.norms)}, or {instead}"
            )
        if str(self.parameters.get("norm", threat.norm)).lower() != threat.norm:
            raise InputError(f"{self.name} contradicts --norm {threat.norm}: set the norm with --norm alone")
        # UPGD's targeted DLR loss wants the label too. Given only the target, it is zero everywhere.
        if targeted and (not entry.targets or self.parameters.get("loss") == "dlr"):
            raise InputError(f"{self.name} is untargeted: leave out --target, or use sieve")

    def run(self, problem: Problem) -> Tensor:
        entry = ENTRIES[self.kind]
        self._check_shapes(entry, problem)
        model = problem.model.as_module(averaged=True)
        if entry.masks_with_zero:
            model = nn.Sequential(model, Function(_non_negative)).eval()
        with running_external(self.name, problem):
            with redirect_stdout(io.StringIO()):  # it complains that it finds no device, which it is then given
                attack = find_class(self.kind)(model, **self._arguments(entry, problem))
            attack.set_device(problem.model.device)
            if problem.criterion.targets is not None:
                attack.set_mode_targeted_by_label(quiet=True)
            classes = problem.criterion.labels if problem.criterion.targets is None else problem.criterion.targets
            examples = problem.model.batcher.map(lambda x, y: attack(x, y).detach(), problem.x_clean, classes)
        if entry.radius:
            # SPSA's rounding can leave a pixel a hair below 0, for which the judge would discard the example.
            return examples.clamp(0, 1)
        # Where pixels are clipped, DeepFool converges on the boundary without crossing it, and EAD leaves [0, 1].
        examples = torch.lerp(problem.x_clean, examples, 1 + OVERSHOOT).clamp(0, 1)
        # A minimum-norm attack that needs more than ε has failed on that image, and has broken no rule.
        too_far = problem.threat.distance(examples, problem.x_clean) > problem.threat.eps
        return torch.where(per_image(too_far), problem.x_clean, examples)

    def _check_shapes(self, entry: Entry, problem: Problem) -> None:
        channels, classes = problem.x_clean.shape[1], problem.clean_scores.shape[1]
        if entry.rgb_only and channels != 3:
            raise InputError(f"{self.name} needs images of 3 channels, not {channels}: use {PREFIX}MIFGSM")
        # The DLR loss divides by the gap to the third logit, and when targeted to the fourth.
        untargeted_dlr = self.parameters.get("loss") == "dlr" or self.parameters.get("version") == "rand"
        fewest = 3 if untargeted_dlr else entry.fewest_classes
        if classes < fewest:
            raise InputError(f"{self.name} needs {fewest} classes for its DLR loss, not {classes}: use autoattack")

    def _arguments(self, entry: Entry, problem: Problem) -> dict[str, Any]:
        accepted = inspect.signature(find_class(self.kind)).parameters
        told: dict[str, Any] = {"n_classes": problem.clean_scores.shape[1], "seed": int(torch.randint(2**31, ()))}
        if entry.step:
            key, share = entry.step
            steps = self.parameters.get(entry.steps, accepted[entry.steps].default if entry.steps in accepted else 1)
            # However few the steps, together they must reach the edge.
            told[key] = max(share, 1 / steps) * problem.threat.eps
            if entry.step_per_pixel:
                told[key] /= problem.x_clean[0].numel() ** 0.5
            elif isinstance(own := self.parameters.get(key), float) and own * steps < IDLE_SHARE * problem.threat.eps:
                problem.log.findings.add(Finding.IDLE)  # a random start alone would hide that
        told |= {**self.parameters, "norm": problem.threat.norm.capitalize()}
        arguments = {key: value for key, value in told.items() if key in accepted}
        # Not filtered, so that a release which renames the radius fails rather than uses its default.
        return arguments | ({entry.radius: problem.threat.eps} if entry.radius else {})


def _non_negative(scores: Tensor) -> Tensor:
    """Adds a constant to each image's logits, which changes neither its margins nor its softmax."""
    return scores - scores.detach().nan_to_num(0, 0, 0).amin(1, keepdim=True).clamp_max(0)
