"""How a network is trained: a recipe is a YAML file of settings, which may build on another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationInfo, field_validator

from robench.attacks.threats import Ball, Sparse, parse_threat, searchable
from robench.data.transform import parse_size
from robench.documents import Document, Parsed, parse_document
from robench.errors import InputError, unknown_name
from robench.files import PathLike
from robench.quantities import listed, parse_number
from robench.registry.card import Share, Split

BUILT_IN = Path(__file__).with_name("recipes")
MAX_BASES = 8
USUAL_LR = {"sgd": 0.1, "adam": 0.001, "muon": 0.02}
FINE_TUNING_SLOWDOWN = 10
"""For a pretrained network, where the user has chosen an optimiser other than Adam, but not its rate."""

_OTHER_NAMES = {"pgd": "pgd-at", "at": "pgd-at", "free": "free-at", "nfgsm": "n-fgsm", "fine-tune": "finetune"}
_IMPLIED = {"lr": "optimizer", "milestones": "schedule"}
"""A user who sets the first has also chosen the second."""

Adaptable = Literal[
    "batch_size", "optimizer", "clip_norm", "schedule", "warmup", "eps_warmup", "awp_start", "fsr_warmup", "shift"
]


class Recipe(Document):
    """docs/training.md describes each setting. Points in time are fractions of the run, so they follow `epochs`."""

    method: Literal["standard", "pgd", "trades", "free", "n-fgsm"] = "standard"
    epochs: PositiveInt = 30
    batch_size: Annotated[int, Field(ge=2)] = 128
    adapt: list[Adaptable] = Field(default=[])
    """The settings that a short run may change."""

    split: Split = "official"
    image_size: str | None = None
    channels: PositiveInt | None = None
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.125
    flip: bool | None = None

    init: Literal["default", "glorot"] = "default"
    optimizer: Literal["sgd", "adam", "muon"] = "sgd"
    lr: PositiveFloat = 0.1
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 0
    clip_norm: NonNegativeFloat = 0
    schedule: Literal["constant", "step", "linear", "cosine"] = "linear"
    milestones: list[Share] = Field(default=[0.5, 0.75])
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0

    norm: str = "linf"
    eps: str = "8/255"
    eps_warmup: Share = 0
    steps: PositiveInt = 10
    step_size: str | None = None
    noise: NonNegativeFloat = 2
    replays: PositiveInt = 8
    trades_beta: NonNegativeFloat = 6

    awp: Share = 0
    awp_start: Annotated[float, Field(ge=0, lt=1)] = 0
    ema: Annotated[float, Field(ge=0, lt=1)] = 0
    fsr: NonNegativeFloat = 0
    fsr_warmup: NonNegativeFloat | None = None
    fsr_top: PositiveInt = 1

    validation_samples: PositiveInt = 1000
    validation_steps: PositiveInt = 10
    precision: Literal["auto", "float32"] = "auto"
    store_as: Literal["float32", "float16"] = "float32"

    @field_validator("method", "init", "optimizer", "schedule", "precision", "store_as", mode="before")
    @classmethod
    def _any_case(cls, keyword: Any) -> Any:
        return keyword.lower() if isinstance(keyword, str) else keyword

    @field_validator("adapt", mode="before")
    @classmethod
    def _all_or_none(cls, keys: Any) -> Any:
        if isinstance(keys, list | tuple):
            return keys
        text = str(keys).lower()
        return {"true": get_args(Adaptable), "false": []}.get(text, listed(text.strip("[]")))

    @field_validator("norm")
    @classmethod
    def _trainable_norm(cls, norm: str) -> str:
        if isinstance(threat := parse_threat(norm, 0), Sparse):
            raise ValueError(f"training takes linf, l2 or dct, not {norm}")
        return threat.norm

    @field_validator("eps", "step_size")
    @classmethod
    def _radius(cls, text: str | None, info: ValidationInfo) -> str | None:
        name = str(info.field_name)
        if text is not None:
            radius = parse_number(text, name)
            if radius <= 0:
                raise ValueError(f"must be greater than 0, not {text}")
            if radius >= 1 and info.data.get("norm") != "l2":
                raise ValueError(f"{text} spans all of [0, 1], where pixels lie: did you mean {radius:g}/255?")
        return text

    @field_validator("image_size", mode="before")
    @classmethod
    def _size(cls, size: Any) -> str | None:
        return None if size is None else "x".join(map(str, parse_size(size)))

    @property
    def threat(self) -> Ball:
        return searchable(parse_threat(self.norm, self.eps))

    @property
    def step_in_eps(self) -> float:
        """The inner attack's step, in units of ε."""
        if self.step_size:
            return parse_number(self.step_size, "step_size") / self.threat.eps
        return 1.0 if self.method in ("free", "n-fgsm") else min(max(2 / self.steps, 0.25), 1.25)


def recipe_names() -> list[str]:
    """The built-in recipes. The first line of each file says what it is."""
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


def recipe_path(recipe: PathLike, folder: Path = Path()) -> Path:
    """A built-in name, or a file, which is looked for in `folder`."""
    name = str(recipe).strip().lower().replace("_", "-")
    name = _OTHER_NAMES.get(name, name)
    if name in recipe_names():
        return BUILT_IN / f"{name}.yaml"
    path = folder / Path(recipe).expanduser()
    if not path.suffix and str(recipe) == path.name and not path.is_file():
        raise unknown_name("recipe", str(recipe), recipe_names())
    return path


def load_recipe(
    recipe: PathLike | Mapping[str, Any], overrides: Mapping[str, Any] | None = None, *, pretrained: bool = False
) -> Recipe:
    """The recipe over its bases, and `overrides` over that. A mistake is blamed on the layer that made it."""
    if "base" in (overrides or {}):
        raise InputError("base is for recipe files: name the recipe with `recipe`")
    given = recipe if isinstance(recipe, Mapping) else {"base": recipe}
    values: dict[str, Any] = {}
    chosen: set[str] = set()  # by the user, and so never adapted
    for layer in [*_with_bases(Parsed(given, "the recipe"), Path(), MAX_BASES), Parsed(overrides or {}, "")]:
        own = {key: value for key, value in layer.values.items() if key != "base"}
        if "eps" not in own and str(own.get("norm", "")).lower() not in ("", values.get("norm", "linf")):
            raise layer.mistake(("norm",), "another norm needs its own eps")
        optimizer = str(own.get("optimizer")).lower()
        if optimizer in USUAL_LR and optimizer != values.get("optimizer") and "lr" not in chosen:
            values["lr"] = USUAL_LR[optimizer]  # the rate of one optimiser does not suit another
        values = Parsed(values | own, layer.source, layer.lines).validate(Recipe).model_dump()
        if Path(layer.source).parent != BUILT_IN:
            chosen |= own.keys() | {_IMPLIED[key] for key in own if key in _IMPLIED}
            if "adapt" in own and str(own["adapt"]).lower() != "true":
                chosen -= set(values["adapt"])  # a setting that `adapt` names is left open on purpose
    values["adapt"] = [key for key in values["adapt"] if key not in chosen]
    as_written = "adapt" in chosen and not values["adapt"]
    if pretrained and "lr" not in chosen and not as_written:
        values["lr"] /= FINE_TUNING_SLOWDOWN
        if values["optimizer"] == "adam" and "optimizer" not in values["adapt"]:
            values["adapt"].append("optimizer")  # it stays Adam, with a rate that follows the weights
    return Recipe(**values)


def _with_bases(layer: Parsed, folder: Path, allowed: int) -> list[Parsed]:
    if "base" not in layer.values:
        return [layer]
    if not layer.values["base"]:
        raise layer.mistake(("base",), "is empty: give it a value, or leave it out")
    if not allowed:
        raise layer.mistake(("base",), f"recipes build on each other in a circle, or more than {MAX_BASES} deep")
    try:
        path = recipe_path(str(layer.values["base"]), folder)
    except InputError as error:
        raise layer.mistake(("base",), str(error)) if layer.lines else error from None
    return [*_with_bases(parse_document(path), path.parent, allowed - 1), layer]


def parse_settings(assignments: list[str]) -> dict[str, Any]:
    """Reads `key=value`, as `--set` takes it."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        key = key.replace("-", "_")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
        if key not in Recipe.model_fields:
            raise unknown_name("setting", key, Recipe.model_fields)
        settings[key] = listed(value.strip("[]")) if key == "milestones" else value
    return settings
