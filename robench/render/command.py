"""Command lines that repeat a result, or look into it."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from robench.data.corruptions.names import NAMES, SEVERITIES
from robench.files import data_folder
from robench.render.table import grouped
from robench.results.attack import UNION, AttackResult, threat_key
from robench.results.gates import MOST_NAMED, GateResult

_DEFAULTS = {"norm": "linf", "attack": ["sieve"], "seed": 0, "per_class": False, "calibration": False}
_DEFAULTS |= {"corruption": list(NAMES), "severity": list(SEVERITIES)}
_NOT_FOR_EXPLAIN = (
    *("samples", "index", "attack", "steps", "step_size", "restarts", "random_start", "target", "per_class"),
    *("calibration", "surrogate", "bpda", "eot_samples", "reject_class", "access", "queries"),
    *("early_stop", "fail_under"),
)


def attack_commands(results: Sequence[AttackResult], more: Sequence[str] = ()) -> list[str]:
    """Models that were run alike share a command. One that was given in Python is MODEL, and such images DATASET."""
    # A run in several norms also gives the result in each.
    unions = [row for row in results if row.has_several_norms]
    parts = {(row.model_checksum, part) for row in unions for part in row.threat.split(f" {UNION} ")}
    results = [row for row in results if (row.model_checksum, row.threat) not in parts]
    runs = {repr(arguments): arguments for arguments in map(_with_all_checkpoints, results)}
    commands = []
    for same in grouped(runs.values(), lambda run: repr(run | {"model": 0, "name": "name" in run})).values():
        together = {key: [run[key] for run in same] for key in ("model", "name") if same[0].get(key)}
        command = "corruptions" if "corruption" in same[0] else "attack"
        commands.append(shlex.join(["robench", command, *_words(same[0] | together), *more]))
    return commands


def explain_command(row: AttackResult, gate: GateResult) -> str:
    arguments = {key: value for key, value in row.repeat.items() if key not in _NOT_FOR_EXPLAIN}
    arguments |= {"eps": [row.eps], "index": [image.index for image in (gate.lost or [])[:MOST_NAMED]]}
    return shlex.join(["robench", "explain", *_words(arguments), "--output", "lost.html"])


def _with_all_checkpoints(row: AttackResult) -> dict[str, Any]:
    if not row.checkpoints:
        return row.repeat
    return row.repeat | {"weights": row.checkpoints.weights} | ({"name": row.group} if "name" in row.repeat else {})


def _words(arguments: dict[str, Any]) -> Iterator[str]:
    arguments = arguments | {"dataset": arguments.get("dataset") or "DATASET"}
    if not arguments.get("model") and not arguments.get("arch"):
        arguments["model"] = "MODEL"
    if arguments.get("arch"):
        arguments["model"] = None if arguments.get("weights") else arguments["model"]
    if arguments.get("data_root") == str(data_folder().absolute()) or Path(arguments["dataset"]).is_absolute():
        arguments.pop("data_root", None)
    for key, value in arguments.items():
        flag = f"--{key.replace('_', '-')}"
        if value is None or (key in _DEFAULTS and value == _DEFAULTS[key]):
            continue
        if isinstance(value, bool):
            yield flag if value else f"--no-{flag[2:]}"
        elif key == "name" and isinstance(value, list) and any("," in name for name in value):
            yield from (word for name in value for word in (flag, name))
        else:
            yield from (flag, _value(key, value))


def _value(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{name}={_value(key, its)}" for name, its in value.items())
    if isinstance(value, list):
        return ("x" if key == "image_size" else ",").join(_value(key, one) for one in value)
    if key in ("eps", "step_size") and not isinstance(value, str):
        return threat_key("", value).strip()
    if key == "crop" and not value:
        return "none"
    return nearby(str(value))


def nearby(text: str) -> str:
    """A path below the working folder as a relative one, so that a report does not tell where its author works."""
    name, at, dataset = text.partition("@")
    if at and Path(dataset).is_absolute():  # a registered model, as NAME@DATASET
        return f"{name}@{nearby(dataset)}"
    relative = text.removeprefix(str(Path.cwd() / "_")[:-1])
    # Without a suffix or a folder it could be taken for a registered model or a named data set.
    return f"./{relative}" if relative != text and Path(relative).stem == relative else relative
