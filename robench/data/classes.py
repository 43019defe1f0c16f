"""Turns a data set's labels into the model's class indices: by an explicit map, by WordNet id, by name or by order."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from robench import progress
from robench.data.images import ImageSet
from robench.data.tables import read_table
from robench.documents import check_json_limits
from robench.errors import InputError, blaming
from robench.files import PathLike
from robench.quantities import listed

ClassMap = Mapping[Any, int | str] | PathLike
"""From the data's classes to the model's: a mapping, `cat=3,dog=5`, a file, `1-based` or `alphabetical`."""

RULES = ("1-based", "alphabetical")
IMAGENET_CLASSES = 1000


def match_classes(
    images: ImageSet, outputs: int, model_names: Sequence[str] | None, class_map: str | dict[str, str] | None = None
) -> ImageSet:
    """`class_map` is as `read_class_map` returns it."""
    if model_names and all(re.fullmatch(r"(LABEL_)?\d+", name) for name in model_names):
        model_names = None
    present = present_classes(images)
    if class_map:
        indices = mapped_classes(present, class_map, model_names)
    elif images.classes:
        indices = _by_name(images, present, outputs, model_names)
    else:
        indices = {label: label for label in present}
    _require_within(images.name, indices, outputs)
    if not model_names and images.classes:
        placed = {indices[label]: name for label, name in present.items()}
        model_names = [placed.get(index, str(index)) for index in range(outputs)]
    table = torch.zeros(max(present) + 1, dtype=torch.int64)
    table[list(indices)] = torch.tensor(list(indices.values()))
    return replace(images, labels=table[images.labels], classes=list(model_names or ()) or None, numbered=True)


def present_classes(images: ImageSet) -> dict[int, str]:
    """The name of each label that occurs."""
    return {label: images.classes[label] if images.classes else str(label) for label in images.labels.unique().tolist()}


def _require_within(name: str, indices: dict[int, int], outputs: int) -> None:
    low, high = min(indices.values()), max(indices.values())
    if low < 0 or high >= outputs:
        hint = "use the model's own data set, or see --class-map"
        if (low, high) == (1, outputs):
            hint = "if they count from 1, add --class-map 1-based"
        raise InputError(
            f"{name} has labels from {low} to {high}, but the model has {outputs} classes (0 to {outputs - 1}): {hint}"
        )


def known_classes(present: dict[int, str], outputs: int, model_names: Sequence[str] | None) -> dict[int, int]:
    """The model's index for each class that it has by name or WordNet id."""
    found = _look_up(present, model_names or [])
    if len(found) < len(present) and outputs in (IMAGENET_CLASSES, IMAGENET_CLASSES + 1):
        wordnet_ids = (files("robench.data") / "imagenet_wordnet_ids.txt").read_text(encoding="ascii").split()
        known = _look_up(present, wordnet_ids)
        if len(known) < len(present) and not model_names:
            from torchvision.models import ResNet18_Weights

            known = _look_up(present, ResNet18_Weights.IMAGENET1K_V1.meta["categories"])
        # The extra class of TensorFlow's ImageNet models is a background that comes first.
        found = {label: index + outputs - IMAGENET_CLASSES for label, index in known.items()} | found
    return found


def _by_name(
    images: ImageSet, present: dict[int, str], outputs: int, model_names: Sequence[str] | None
) -> dict[int, int]:
    found = known_classes(present, outputs, model_names)
    if len(found) == len(present):
        return found
    as_many = images.class_count == outputs
    if as_many or (images.numbered and not model_names and not found):
        in_order = {label: label for label in present}
    else:
        in_order = {label: place for place, label in enumerate(present)} if len(present) == outputs else {}
    if in_order and found.items() <= in_order.items():
        if model_names:
            progress.say(
                f"The classes of {images.name} are not named as the model's are, so they are matched in order."
            )
        return in_order
    unmatched = next(name for label, name in present.items() if label not in found)
    raise InputError(
        f"{images.name} has {images.class_count} classes and the model {outputs}, and it is not clear which of them "
        f"{unmatched!r} is: say so with --class-map '{unmatched}=INDEX,...' or a file"
    )


def _look_up(wanted: dict[int, str], names: Sequence[str]) -> dict[int, int]:
    """The index of each wanted name in `names`. A whole name beats a synonym; one that matches twice is left out."""
    places: dict[tuple[bool, str], set[int]] = {}
    for index, name in enumerate(names):
        for rank, spelling in enumerate(_spellings(name)):
            places.setdefault((rank == 0, spelling), set()).add(index)
    found = {}
    for label, name in wanted.items():
        fits = (places.get((whole, spelling)) for spelling in _spellings(name) for whole in (True, False))
        if len(best := next(filter(None, fits), set())) == 1:
            found[label] = min(best)
    return found


def _spellings(name: str) -> list[str]:
    """The whole name, its WordNet id, and each synonym, without case, spaces or punctuation."""
    forms = [name, *re.findall(r"(?<![a-z])n\d{8}", name), *name.split(",")]
    return [re.sub(r"[\s_'\-,.()]", "", form.casefold()) for form in forms]


def mapped_classes(
    present: dict[int, str], class_map: str | dict[str, str], model_names: Sequence[str] | None
) -> dict[int, int]:
    if class_map == "1-based":
        return {label: label - 1 for label in present}
    if isinstance(class_map, str):
        return {label: place for place, label in enumerate(sorted(present, key=present.__getitem__))}
    keys = [str(int(key)) if key.isdecimal() else key for key in class_map]
    values, places = list(class_map.values()), _look_up(present, keys)
    if missing := [name for label, name in present.items() if label not in places]:
        raise InputError(f"--class-map says nothing of the class {missing[0]!r}, or says it twice")
    targets = {label: values[place] for label, place in places.items()}
    indices = _look_up(targets, model_names or []) | {k: int(v) for k, v in targets.items() if v.isdecimal()}
    if unknown := [target for label, target in targets.items() if label not in indices]:
        raise InputError(f"--class-map: {unknown[0]!r} is neither an index nor the name of one class of the model")
    return indices


def read_class_map(class_map: ClassMap) -> str | dict[str, str]:
    """One of the rules, or the pairs as text."""
    if isinstance(class_map, Mapping):
        pairs = list(class_map.items())
    elif (text := str(class_map).strip()).lower() in RULES:
        return text.lower()
    elif os.path.isfile(path := Path(text).expanduser()):  # noqa: PTH113 (Path.is_file raises for a long name)
        pairs = _pairs_in_json(path) if path.suffix.lower() == ".json" else _pairs_in_table(path)
    elif all("=" in part for part in listed(text)):
        pairs = [part.rpartition("=")[::2] for part in listed(text)]
    else:
        raise InputError(f"--class-map {text} is not a file, pairs such as cat=3,dog=5, {' or '.join(RULES)}")
    texts: dict[str, str] = {}
    for key, value in pairs:
        if texts.setdefault(str(key).strip(), str(value).strip()) != str(value).strip():
            raise InputError(f"--class-map gives {key!r} two meanings")
    if not texts:
        raise InputError("--class-map is empty")
    return texts


def _pairs_in_json(path: Path) -> list[tuple[Any, Any]]:
    with blaming(f"cannot read {path} as a JSON object or list"):
        check_json_limits(path)
        content = json.loads(path.read_bytes())
        if isinstance(content, list):
            return [(name, index) for index, name in enumerate(content)]
        return list(content.items())


def _pairs_in_table(path: Path) -> list[tuple[Any, Any]]:
    """A header needs no special care: it is a pair that no class asks for."""
    rows = [[cell for cell in row if cell] for _, row in read_table(path)]
    if pairs := [(row[0], row[1]) for row in rows if len(row) == 2]:
        return pairs
    raise InputError(f"{path} needs two columns: the data's class, then the model's")
