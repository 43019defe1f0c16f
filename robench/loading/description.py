"""How a suite or a study describes models, data and threat models, and where the paths in it lead."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from robench.attacks.threats import Threat, parse_threat
from robench.data.named import known_name
from robench.data.selection import is_listing
from robench.documents import Document, Keys, MayBeEmpty, Parsed, anywhere, parse_document, unless_blank
from robench.errors import InputError, unknown_name
from robench.files import PathLike, data_folder
from robench.loading.adaptive import AdaptiveOptions, parse_bpda
from robench.loading.models import is_file_name
from robench.loading.names import weights_files
from robench.loading.options import checked_options
from robench.models.checkpoints import require_file
from robench.quantities import listed

FORMAT = 1
"""It rises only when an old file would mean something else. New keys do not need it: old releases refuse them."""


def _as_list(value: Any) -> Any:
    if isinstance(value, dict):
        return [value]
    items = value if isinstance(value, list) else listed(value)
    if not items:
        raise ValueError("is empty")
    return items


type Several[T] = Annotated[list[T], BeforeValidator(_as_list)]
"""A list, one value, or text with commas."""
Count = Annotated[int, Field(gt=0)]


class Description(Document):
    """The base of a suite file and of a study file."""

    format: int = FORMAT
    name: str | None = None


class LoadEntry(Document):
    """The keys that may belong to a model or to a data set."""

    name: str | None = None
    image_size: str | list[int] | None = None
    crop: str | None = None
    class_map: str | dict[str, str] | None = None
    allow_low_accuracy: bool | None = None


class ModelEntry(LoadEntry):
    model: str | None = None
    weights: str | list[str] | None = None
    weights_key: str | None = None
    arch: str | None = None
    mean: str | list[str] | None = None
    std: str | list[str] | None = None
    channel_order: str | None = None
    layout: str | None = None
    surrogate: str | None = None
    bpda: Several[str] | None = None
    eot_samples: Count | None = None
    reject_class: str | None = None

    @property
    def label(self) -> str:
        return self.name or self.model or self.arch or ""


class DataEntry(LoadEntry):
    dataset: str | None = None
    data_root: str | None = None
    labels: str | None = None
    part: Literal["test", "validation", "train", "all"] | None = None
    samples: Count | None = None
    index: Several[str] | None = None

    @property
    def label(self) -> str:
        return self.name or self.dataset or ""


class AttackTuning(Document):
    """Each is the option of that name. None leaves the attack's default."""

    steps: Count | None = None
    step_size: str | None = None
    restarts: Count | None = None
    random_start: bool | None = None

    @property
    def tuning(self) -> Any:
        return self.model_dump(include=set(AttackTuning.model_fields), exclude_none=True)


Norm = Annotated[str, AfterValidator(lambda norm: parse_threat(norm, 0).norm)]


class ThreatEntry(AttackTuning):
    norm: Norm | None = None
    eps: Several[str] | None = None

    def radii(self) -> list[str]:
        if not (radii := listed(self.eps)):
            raise InputError("it needs an eps, such as 8/255")
        return radii

    def threats(self) -> list[Threat]:
        """One per ε, in the order written."""
        return [parse_threat(self.norm or "linf", eps) for eps in self.radii()]


class ParsedDescription(Parsed):
    """A path in it is taken from the file's folder, never from the one that the command runs in."""

    @property
    def folder(self) -> Path:
        return Path(self.source).expanduser().absolute().parent

    def mistake(self, keys: Keys, problem: str) -> InputError:
        # A single value may be written in place of a list or a mapping, so not every key is in the file.
        return super().mistake(self.written(keys), problem)

    def require_known(self, keys: Keys, kind: str, names: Iterable[str] | None, known: Iterable[str]) -> None:
        if unknown := sorted(set(names or ()) - set(known)):
            raise self.mistake((*keys, unknown[0]), str(unknown_name(kind, unknown[0], known)))

    def path(self, path: str) -> Path:
        return self.folder / Path(path).expanduser()

    def spec(self, spec: str) -> str:
        """A built-in name as it is, or `file.py:name` with its full path."""
        return str(self.path(spec)) if ".py:" in spec else spec

    def dataset(self, dataset: str, data_root: Path | None = None) -> str:
        """A named data set, or a path in the file's folder or else in the data root. It need not exist."""
        places = [self.path(dataset), data_folder(data_root).absolute() / dataset]
        return known_name(dataset) or str(next(filter(os.path.exists, places), places[0]))

    def load_options(self, keys: Keys, entry: LoadEntry) -> dict[str, Any]:
        """The entry as keywords of the API, checked as far as they can be without loading anything."""
        options = entry.model_dump(exclude_none=True, exclude={"name"})
        data_root = self.path(options["data_root"]) if "data_root" in options else None
        for key, value in options.items():
            with self.blaming((*keys, key)):
                options[key] = self._resolved(key, value, data_root)
                if key not in ("model", "weights", *AdaptiveOptions.__annotations__):
                    checked_options({key: options[key]})  # type: ignore[misc]
        return options

    def _file(self, path: str) -> Path:
        require_file(self.path(path), "the file")
        return self.path(path)

    def _resolved(self, key: str, value: Any, data_root: Path | None) -> Any:
        if key == "weights":
            return [self._file(one) for one in weights_files(value, self.folder)]
        if key == "labels":
            return self._file(value)
        if key == "index" and is_listing(value[0]):
            return self._file(value[0])
        if key == "data_root":
            return self.path(value)
        if key == "dataset" and not known_name(value):
            if os.path.exists(found := self.dataset(value, data_root)):  # noqa: PTH110 (the name may be too long)
                return found
            raise InputError(f"{value} is neither a named data set nor in {self.folder} or {data_folder(data_root)}")
        if key == "bpda":
            return {name: self._resolved("model", one, None) for name, one in parse_bpda(value).items()}
        if key in ("model", "surrogate"):
            return str(self.path(value)) if is_file_name(value) else self.spec(value)
        if key == "class_map" and isinstance(value, str) and value.lower().endswith((".json", ".csv", ".tsv", ".txt")):
            return self.path(value)
        return value


def read_description[D: Document](
    path: PathLike, kind: type[D], may_be_empty: MayBeEmpty = unless_blank
) -> tuple[D, ParsedDescription]:
    parsed = parse_document(path, anywhere)
    # First, since a later format's keys would all look like mistakes.
    if (written := parsed.values.get("format", FORMAT)) not in (FORMAT, str(FORMAT)):
        raise parsed.mistake(("format",), f"this release reads format {FORMAT}, not {written!r}: upgrade robench")
    parsed.require_values(may_be_empty)
    return parsed.validate(kind), ParsedDescription(**vars(parsed))
