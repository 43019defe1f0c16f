"""What a study reports."""

from typing import ClassVar, Literal

from pydantic import Field

from robench.results.analysis import DetectionResult, Explanation, SpectrumResult
from robench.results.record import Record
from robench.results.training import Epoch

Plot = Literal["eigenvalues", "variation", "layers", "histograms", "grad-cam", "examples", "bands", "calibration"]


class Estimate(Record):
    """A rate from 0 to 1, or the difference of two, as the mean over seeds."""

    value: float
    interval: tuple[float, float] | None
    """95%, for the choice of images and, if there are several, of seeds. A calibration error has none."""
    deviation: float | None
    """The standard deviation over seeds."""
    seeds: list[float]
    """Each seed's own value. Empty for a difference."""
    samples: int
    pixel_distance: float
    verdict: Literal["ok", "suspect"]


class Comparison(Record):
    """One value of a paper's table, beside what was measured. Rates are from 0 to 1."""

    table: str
    dataset: str
    model: str
    against: str | None = None
    """If set, the values are those of `model` minus those of this one."""
    measure: str
    norm: str
    eps: float
    paper: float | None
    paper_deviation: float | None = None
    measured: Estimate | None
    """Under the paper's attack. None if it was not run."""
    sieve: Estimate | None
    findings: list[str]
    read: str = "attack.robust_accuracy"
    """Which result of which command it is."""
    attack: str | None = None

    not_in_csv: ClassVar[set[str]] = {"read", "attack"}


class Section(Record):
    name: str
    title: str
    notes: list[str]


class StudyTable(Section):
    rows: list[Comparison]


class Series(Record):
    """What one trained model adds to a figure."""

    model: str
    """As the study calls it, whatever the seed."""
    records: list[SpectrumResult | DetectionResult | Explanation | Epoch]


class StudyFigure(Section):
    plot: Plot
    series: list[Series]
    """Empty if it was not run."""


class Departure(Record):
    """A setting that differs from the paper's."""

    setting: str
    paper: str
    here: str
    of: str
    """Which models, measures, tables or figures."""


class Workload(Record):
    """How much work a size of a study has in all, and how much of it is left."""

    size: str | None
    device: str
    models: int
    models_left: int
    measurements: int
    measurements_left: int
    to_download: list[str]


class StudyReport(Record):
    name: str
    title: str
    size: str | None
    replication: bool = True
    """Whether the study has a paper's values to compare with."""
    wide: bool = False
    """Whether the study asks for wide tables."""
    notes: list[str] = Field(default_factory=list)
    tables: list[StudyTable] = Field(default_factory=list)
    figures: list[StudyFigure] = Field(default_factory=list)
    departures: list[Departure] = Field(default_factory=list)
    costs: list[Workload] = Field(default_factory=list)
    """A dry run has these and nothing else."""

    @property
    def results(self) -> list[Comparison]:
        return [row for table in self.tables for row in table.rows]
