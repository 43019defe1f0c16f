"""`--format robustbench`: the JSON of a submission to RobustBench, which holds only a full run of AutoAttack."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from robench.errors import InputError
from robench.results.attack import RANDOM_MODEL, AttackResult, OfficialSet, threat_key

THREATS = {"cifar10": ("linf 8/255", "l2 0.5"), "cifar100": ("linf 8/255",), "imagenet": ("linf 4/255",)}
ALTERING = ("target", "surrogate", "bpda", "eot_samples", "reject_class", "index")
REFUSED = "--format robustbench needs"


def require_submittable(arguments: Mapping[str, Any], test_set: OfficialSet | None, samples: int) -> None:
    """`arguments` are those that repeat the run."""
    if "autoattack" not in arguments["attack"]:
        raise InputError(f"{REFUSED} the reference AutoAttack: add --attack autoattack")
    if option := next((key for key in ALTERING if arguments.get(key) is not None), None):
        raise InputError(f"{REFUSED} the standard evaluation, without --{option.replace('_', '-')}")
    if not test_set:
        raise InputError(
            f"{REFUSED} the official test images of CIFAR-10 or CIFAR-100 at 32×32, or ImageNet's validation images"
        )
    if samples < test_set.size:
        raise InputError(
            f"{REFUSED} all {test_set.size:,} images of {test_set.name}, not {samples:,}: leave out --samples"
        )
    threats = [threat_key(arguments["norm"], eps) for eps in arguments["eps"]]
    if len(threats) > 1 or threats[0] not in THREATS[test_set.name]:
        raise InputError(
            f"{REFUSED} {' or '.join(THREATS[test_set.name])} on {test_set.name}, not {', '.join(threats)}"
        )


def submission(results: Sequence[AttackResult]) -> str:
    """From one model's results. What only its authors know is null."""
    row = _autoattack_run(results)
    assert row.test_set
    same = [one for one in results if (one.data_fingerprint, one.threat) == (row.data_fingerprint, row.threat)]
    lowest, is_suspect = min(same, key=lambda one: one.robust_accuracy), any(one.verdict == "suspect" for one in same)
    entry = {
        "link": None,
        "name": row.model,
        "authors": None,
        "additional_data": None,
        "number_forward_passes": None,
        "dataset": row.test_set.name,
        "venue": None,
        "architecture": row.repeat.get("arch"),
        "eps": row.threat.split()[1],
        "clean_acc": f"{100 * row.clean_accuracy:.2f}",
        "reported": None,
        "autoattack_acc": f"{100 * row.robust_accuracy:.2f}",
        "unreliable": is_suspect,
    }
    notes = ["robench's checks marked the result suspect."] if is_suspect else []
    if lowest.robust_accuracy < row.robust_accuracy:
        entry["external"] = f"{100 * lowest.robust_accuracy:.2f}"
        notes.append(f"{entry['external']}% robust accuracy is from robench ({', '.join(lowest.repeat['attack'])}).")
    if row.samples > 10_000:
        notes.append(f"Measured on all {row.samples:,} validation images.")
    return json.dumps(entry | ({"footnote": " ".join(notes)} if notes else {}), indent=2) + "\n"


def _autoattack_run(results: Sequence[AttackResult]) -> AttackResult:
    runs, refusal = [], InputError(f"{REFUSED} a result of the reference AutoAttack: run --attack autoattack")
    for row in (row for row in results if row.attack == "autoattack"):
        try:
            require_submittable(row.repeat | {"eps": [row.eps]}, row.test_set, row.samples)
            runs.append(row)
        except InputError as error:
            refusal = error
    if not runs:
        raise refusal
    if len({(row.model_checksum, row.threat, row.data_fingerprint) for row in runs}) > 1:
        raise InputError(f"{REFUSED} one model and threat model: choose with --model, --dataset and --norm")
    if any(RANDOM_MODEL in row.finding_codes for row in runs):
        raise InputError(f"{REFUSED} a deterministic model, and the output of {runs[0].model} is random")
    return min(runs, key=lambda row: row.robust_accuracy)
