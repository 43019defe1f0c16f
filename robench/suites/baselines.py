"""Stored results to compare with. A result that is not of the same images, threat model and attack is never offered."""

import math
from pathlib import Path
from typing import Any

from robench.attacks.base import Attack
from robench.attacks.names import StepOptions, parse_attacks
from robench.attacks.queries.attack import RandomSearch
from robench.attacks.threats import Threat
from robench.documents import check_json_limits
from robench.errors import InputError, unknown_name
from robench.evaluation.task import EvalTask
from robench.results.attack import WORST_CASE, AttackResult
from robench.results.gates import Accuracy
from robench.results.record import read_records
from robench.suites.same_images import difference, on_same_images

RENEW = "--update-baselines writes a new one"


class Baseline:
    """A file that `--format json` or `--update-baselines` wrote."""

    def __init__(self, path: Path, model: str | None) -> None:
        if not path.exists():
            raise InputError(f"{path} does not exist: {RENEW}")
        check_json_limits(path)
        self.path, self.model = path, model
        try:
            self.rows = [row for row in read_records(path, AttackResult) if row.target is None]
        except InputError as error:
            raise InputError(f"{error}: {RENEW}") from error
        if not self.rows:
            raise InputError(f"{path} holds no untargeted results: {RENEW}")
        # Missing bits would read as images that the baseline got wrong, and so hide a regression.
        for row in self.rows:
            if {len(row.clean_bits), len(row.robust_bits)} != {4 * math.ceil(row.samples / 24)}:
                raise InputError(f"{path} is damaged: it does not have a result for each image")

    def result_for(self, task: EvalTask, written: str, threat: Threat, accuracy: Accuracy) -> AttackResult:
        """`written` is what the suite calls the model."""
        images, attacks = task.loaded.images, task.config.attacks
        rows = self._of_model(task.loaded.name, written)
        if task.config.corruptions and accuracy == "robust":
            rows = self._of_threat(rows, threat)  # first, since it decides which of a folder's files are the images
        if not (same_images := on_same_images(rows, task.loaded)):
            raise self._unlike(difference(rows, task.loaded))
        if accuracy == "clean":
            return max(same_images, key=lambda row: row.clean_accuracy)
        same_threat = self._of_threat(same_images, threat)
        sizes = [(one.input or images.preparation).partition(",")[0] for one in same_threat]
        if threat.norm != "linf" and (size := images.preparation.partition(",")[0]) not in sizes:
            raise self._unlike(f"another image size ({sizes[0]}) than {size}, which changes what {threat.key} allows")
        if not (same_attack := [row for row in same_threat if _essence(_attacks_behind(row)) == _essence(attacks)]):
            stored = ", ".join(dict.fromkeys(row.attack for row in same_threat if row.attack != WORST_CASE))
            raise self._unlike(f"other attacks or settings ({stored}) than {', '.join(one.name for one in attacks)}")
        stored_options, options = _adaptation(same_attack[0].repeat), _adaptation(task.loaded.origin)
        if stored_options != options:
            raise self._unlike(f"other adaptive options ({stored_options}) than these ({options})")
        return max(same_attack, key=lambda row: row.robust_accuracy)

    def _of_threat(self, rows: list[AttackResult], threat: Threat) -> list[AttackResult]:
        if not (same := [row for row in rows if row.threat == threat.key]):
            stored = ", ".join(dict.fromkeys(row.threat for row in rows))
            raise self._unlike(f"another threat model ({stored}) than {threat.key}")
        return same

    def _of_model(self, name: str, written: str) -> list[AttackResult]:
        """The model that the gate names, else the file's only one, else the one of the same name, weights aside."""
        stored = {row.model for row in self.rows}
        wanted = self.model or (self.rows[0].model if len(stored) == 1 else name)
        alike = {wanted} & stored or {row.model for row in self.rows if (self.model or written) in row.aliases}
        if len(alike) != 1:
            raise InputError(f"{self.path}: {unknown_name('model', wanted, stored)} (baseline_model says which)")
        return [row for row in self.rows if row.model in alike]

    def _unlike(self, what: str) -> InputError:
        return InputError(f"{self.path.name} was measured with {what}, so they do not compare: {RENEW}")


def _attacks_behind(row: AttackResult) -> list[Attack]:
    if row.corruptions:
        return []
    if row.access:
        return [RandomSearch()]
    tuning: Any = {key: row.repeat.get(key) for key in StepOptions.__annotations__}
    attacks = parse_attacks(row.repeat.get("attack", []), **tuning)
    return [attack for attack in attacks if row.attack in (WORST_CASE, attack.name)]


def _adaptation(arguments: dict[str, Any]) -> str:
    """A surrogate or approximation may change with the model, so only its presence counts."""
    valued = [f"{key}: {arguments[key]}" for key in ("eot_samples", "reject_class") if key in arguments]
    return ", ".join([*(key for key in ("surrogate", "bpda") if key in arguments), *valued]) or "none"


def _essence(attacks: list[Attack]) -> set[str]:
    """The same for `pgd:steps=20` as for `pgd` with `--steps 20`."""
    return {f"{type(attack).__name__}{vars(attack) | {'name': None}}" for attack in attacks}
