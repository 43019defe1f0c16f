"""The names by which the parts of a study, and `--only`, refer to other parts."""

import re

from robench.loading.description import ParsedDescription
from robench.studies.file import StudyFile


def require_known_names(file: StudyFile, parsed: ParsedDescription) -> None:
    require = parsed.require_known
    datasets = {entry.dataset for entry in file.sections.values()}
    skippable = [*file.measures, *file.tables, *file.figures]
    require(("training_on",), "data set", file.training_on, datasets)
    require(("compare",), "model", [model for pair in file.compare for model in pair], file.models)
    for name, measure in file.measures.items():
        require(("measures", name, "source"), "model", filter(None, [measure.source]), file.models)
    for keys, entry in file.sections.items():
        require((*keys, "models"), "model", entry.models, file.models)
        require((*keys, "paper"), "model", getattr(entry, "paper", ()), entry.models)
        require((*keys, "measures"), "measure", entry.measures, file.measures)
    for name, size in file.sizes.items():
        sources = [measure.source for measure in size.measures.values() if measure.source]
        require(("sizes", name, "data"), "data set", size.data, datasets)
        require(("sizes", name, "models"), "model", size.models, file.models)
        require(("sizes", name, "measures"), "measure", size.measures, file.measures)
        require(("sizes", name, "measures"), "model", sources, file.models)
        require(("sizes", name, "skip"), "measure, table or figure", size.skip, skippable)


def as_typed(name: str) -> str:
    return re.sub(r"[\W_]+", "-", name.casefold()).strip("-")


def is_called(name: str, wanted: str) -> bool:
    """`table-1` is Table 1 on every data set, but not Table 10. `figure-6` is Figures 6a and 6b."""
    return name == wanted or bool(re.match(rf"{re.escape(as_typed(wanted))}((?<=\d)[a-z])?(-|$)", as_typed(name)))
