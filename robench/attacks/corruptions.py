"""The common corruptions as a threat model, under which accuracy is the mean over corruptions and severities."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from robench.attacks.threats import Linf, Threat
from robench.data.corruptions.names import NAMES, SEVERITIES, Corruption, Severities, parse_names, parse_severities
from robench.data.corruptions.official import EXTRA
from robench.errors import InputError
from robench.quantities import listed
from robench.results.corruptions import CORRUPTIONS, Source


@dataclass(frozen=True)
class CommonCorruptions(Threat):
    names: tuple[str, ...]
    severities: tuple[int, ...]
    source: Source | None = field(default=None, compare=False)
    """The data set decides it, so a suite knows it only once that is loaded."""
    norm = CORRUPTIONS

    @property
    def key(self) -> str:
        """Such as `corruptions generated`, or `corruptions files fog,snow severity 5`."""
        names = "" if self.names == NAMES else ",".join(self.names)
        severities = "" if self.severities == SEVERITIES else f"severity {','.join(map(str, self.severities))}"
        return " ".join(filter(None, [self.norm, self.source, names, severities]))

    @property
    def each(self) -> list[Corruption]:
        return [Corruption(name, severity) for name in self.names for severity in self.severities]

    def distance(self, x: Tensor, x_clean: Tensor) -> Tensor:
        return Linf(0).distance(x, x_clean)


def parse_corruptions(names: str | Sequence[str] | None, severities: Severities) -> CommonCorruptions:
    if extra := [name for name in listed(names) if name in EXTRA]:
        raise InputError(f"{extra[0]} is one of the official sets' four extra corruptions, and not in the benchmark")
    return CommonCorruptions(0.0, tuple(parse_names(names)), tuple(parse_severities(severities)))
