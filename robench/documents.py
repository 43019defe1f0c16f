"""Reads the YAML files that people write (cards, recipes, suites) into checked models, within stated limits."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from robench.errors import InputError, unknown_name
from robench.files import PathLike

MAX_BYTES = 4 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000
"""All three hold with every alias written out."""
MAX_JSON_BYTES = 32 << 20

Keys = tuple[str | int, ...]
MayBeEmpty = Callable[[Keys, bool], bool]
"""Whether the value at these keys may be empty, given whether it is blank rather than spelt out as null, [] or {}."""

_LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


class Document(BaseModel):
    """The base of a model that is read from a file, and of its parts. An unknown key is a mistake."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )


@dataclass(frozen=True)
class Parsed:
    """Plain values, and where each came from."""

    values: Mapping[str, Any]
    source: str
    lines: Mapping[Keys, int] = field(default_factory=dict)
    empty: Mapping[Keys, bool] = field(default_factory=dict)
    """Where values are empty, and whether each is blank."""

    def mistake(self, keys: Keys, problem: str) -> InputError:
        """An error that points at `keys`, as in `suite.yaml, line 7: gates[0].floor: ...`."""
        line = next((self.lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in self.lines), None)
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
        place = f"{self.source}, line {line}" if line else self.source
        return InputError(": ".join(filter(None, [place, path, problem])))

    @contextmanager
    def blaming(self, keys: Keys, context: str = "") -> Iterator[None]:
        """Points any input error of the block at `keys`."""
        try:
            yield
        except InputError as error:
            raise self.mistake(self.written(keys), f"{context}{error}") from error

    def require_values(self, may_be_empty: MayBeEmpty) -> None:
        for keys, blank in self.empty.items():
            if keys and not may_be_empty(keys, blank):
                raise self.mistake(keys, "is empty: give it a value, or leave it out")

    def validate[D: BaseModel](self, model: type[D]) -> D:
        try:
            return model.model_validate(self.values)
        except ValidationError as invalid:
            # A misspelt key also shows up as a missing one, and the misspelling is the cause.
            error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
            keys = self.written(error["loc"])
            if error["type"] == "extra_forbidden":
                problem = str(unknown_name("key", str(keys[-1]), _field_names(model, error["loc"][:-1])))
            elif error["type"] == "missing":
                problem = f"{error['loc'][-1]!r} is missing"
            elif error["type"] == "value_error":
                problem = str(error["ctx"]["error"])
            else:
                problem = f"{error['msg'].removeprefix('Input ')}, not {str(error['input'])[:60]!r}"
            raise self.mistake(keys, problem) from None

    def written(self, location: Keys) -> Keys:
        """`location` without the steps that pydantic adds for the members of a union."""
        keys: Keys = ()
        value: Any = self.values
        for key in location:
            if key in (value if isinstance(value, Mapping) else range(len(value) if isinstance(value, list) else 0)):
                keys, value = (*keys, key), value[key]
        return keys


def anywhere(keys: Keys, blank: bool) -> bool:
    return True


def unless_blank(keys: Keys, blank: bool) -> bool:
    return not blank


def parse_document(path: PathLike, may_be_empty: MayBeEmpty = unless_blank) -> Parsed:
    """A key without a value is most often a slip or an unset template variable, so it never just means the default."""
    content = _content(path, MAX_BYTES)
    builder = _Builder(str(path), yaml.parse(content, _LOADER))
    try:
        documents = [values for values in builder.documents() if values is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not UTF-8 text: {str(error).partition(chr(10))[0]}") from error
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path} must hold one mapping of `key: value` lines")
    parsed = Parsed(documents[0], str(path), builder.lines, builder.empty)
    parsed.require_values(may_be_empty)
    return parsed


def texts_in(path: PathLike) -> set[str]:
    """Every text in a document, or the words of one that cannot be parsed."""
    with suppress(InputError):
        return set(_texts(parse_document(path, anywhere).values))
    with suppress(InputError):
        text = re.sub(r"(?m)(^|\s)#.*", "", _content(path, MAX_BYTES).decode(errors="replace"))
        return set(re.split(r"""[\s,\[\]{}"']+""", text, maxsplit=MAX_VALUES))
    return set()


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in _items(value):
        yield from _texts(item)


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def check_json_limits(path: PathLike, max_bytes: int = MAX_JSON_BYTES) -> None:
    """For a JSON file that a user gives, before it is parsed."""
    outside_strings = re.sub(rb'(?s)"(?:[^"\\]++|\\.)*+"?', b"", _content(path, max_bytes))
    brackets = re.sub(rb"[^][{}]+", b"", outside_strings)
    if any(depth > MAX_DEPTH for depth in accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)):
        raise InputError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels")


def _content(path: PathLike, max_bytes: int) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes >> 20} MB")
    return content


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        # Only double quotes escape Unicode's other line breaks, which would be read back as spaces.
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def to_yaml(values: Mapping[str, Any]) -> str:
    return yaml.dump(
        dict(values), None, _Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=118
    )


class _Builder:
    """Turns parser events into plain values, checking each limit before anything large is built."""

    def __init__(self, source: str, events: Iterator[Any]) -> None:
        self.source, self.events = source, events
        self.lines: dict[Keys, int] = {}
        self.empty: dict[Keys, bool] = {}
        self.anchors: dict[str, Any] = {}
        self.count = self.characters = 0

    def documents(self) -> Iterator[Any]:
        return (self._value(event, ()) for event in self.events if isinstance(event, yaml.NodeEvent))

    def _value(self, event: Any, keys: Keys) -> Any:
        self.lines.setdefault(keys, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._mistake(event, f"the alias *{event.anchor} has no anchor that ends before it")
            value = self.anchors[str(event.anchor)]
            self._count_against_limits(event, value, len(keys))
            return value
        text = event.value if isinstance(event, yaml.ScalarEvent) else None
        self._count_against_limits(event, text, len(keys))
        if event.tag and event.tag != "tag:yaml.org,2002:str":
            raise self._mistake(event, f"tags such as {event.tag} are not allowed")
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else _plain_scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, (*keys, index)) for index, item in enumerate(self._members())]
        else:
            value = self._mapping(keys)
        blank = text is not None and not text.strip()
        if blank or value in (None, [], {}):
            self.empty[keys] = blank
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def _mapping(self, keys: Keys) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key in self._members():
            if not isinstance(key, yaml.ScalarEvent):
                raise self._mistake(key, "a key must be plain text")
            if key.value in mapping:
                raise self._mistake(key, f"{key.value!r} is already set on line {self.lines[*keys, key.value]}")
            self.characters += len(key.value)
            self.lines[*keys, key.value] = key.start_mark.line + 1  # type: ignore[union-attr]
            mapping[key.value] = self._value(next(self.events), (*keys, key.value))
        merged, inherited = mapping.pop("<<", []), {}
        for other in reversed(merged) if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise Parsed({}, self.source, self.lines).mistake((*keys, "<<"), "only mappings can be merged")
            inherited.update(other)
        return inherited | mapping

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def _count_against_limits(self, event: Any, value: Any, depth: int) -> None:
        """Counts `value` and all that it holds. Going through an alias ends at the first limit that it exceeds."""
        text = value if isinstance(value, str) else ""
        self.count += 1 + text.count(",")  # text with commas may be read as a list
        self.characters += sum(map(len, value)) if isinstance(value, dict) else len(text)
        if self.characters > MAX_BYTES:
            raise self._mistake(event, f"larger than the limit of {MAX_BYTES >> 20} MB, with aliases written out")
        if self.count > MAX_VALUES:
            raise self._mistake(event, f"more than the limit of {MAX_VALUES:,} values, with aliases written out")
        if depth > MAX_DEPTH:
            raise self._mistake(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        for item in _items(value):
            self._count_against_limits(event, item, depth + 1)

    def _mistake(self, event: Any, problem: str) -> InputError:
        return InputError(f"{self.source}, line {event.start_mark.line + 1}: {problem}")


def _plain_scalar(text: str) -> Any:
    """A number only if it prints back as written, so `010`, `1.10` and `no` stay text until a field says otherwise."""
    if re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]+)?", text):
        number = float(text) if "." in text else int(text)
        return number if str(number) == text else text
    return _WORDS.get(text.lower(), text) if text in (text.lower(), text.title(), text.upper()) else text


def _field_names(model: type[BaseModel], location: Keys) -> list[str]:
    """The keys that `model` allows at `location`."""
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    for index, key in enumerate(location):
        if key in fields:
            inner = _models_in(fields[str(key)].annotation)
            return [name for part in inner for name in _field_names(part, location[index + 1 :])]
    return list(fields)


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if arguments := get_args(annotation):
        return [model for argument in arguments for model in _models_in(argument)]
    return [annotation] if isinstance(annotation, type) and issubclass(annotation, BaseModel) else []
