"""Which entry a user means. One name can stand for several, each with its own weights."""

from robench import progress
from robench.data.published import HUB, PublishedEntry, published_entries
from robench.errors import InputError, unknown_name


def entries_named(spec: str) -> list[PublishedEntry]:
    """Those that fit `NAME`, `NAME@cifar100`, `NAME@L2` or `NAME@cifar10/L2`, with or without `robustbench:`."""
    name, _, pins = spec.removeprefix(f"{HUB}:").partition("@")
    named = [entry for entry in published_entries() if entry.name == name]
    if not named:
        raise unknown_name("RobustBench model", name, {entry.name for entry in published_entries()})
    wanted = {pin.lower().replace("-", "") for pin in pins.split("/") if pin}
    if pinned := [entry for entry in named if wanted <= {entry.dataset, entry.threat_model.lower()}]:
        return pinned
    raise InputError(f"RobustBench has no entry {name}@{pins}: choose {_choices(named)}")


def choose_entry(spec: str, dataset: str | None = None, norm: str | None = None) -> PublishedEntry:
    """The run's data set and norm decide what `spec` leaves open. Without them, RobustBench's defaults do."""
    entries = fitting = entries_named(spec)
    if len({entry.threat_model for entry in entries}) > 1:
        fitting = [entry for entry in fitting if entry.threat_model.lower() == (norm or "linf")]
    if len({entry.dataset for entry in entries}) > 1 and (dataset is not None or len(fitting) > 1):
        fitting = [entry for entry in fitting if entry.dataset == (dataset or "cifar10")]
    if len(fitting) != 1:
        raise InputError(
            f"{spec} names several entries, and this run's data set and norm do not select one: "
            f"choose {_choices(entries)}"
        )
    if len(entries) > 1:
        progress.say(f"Taking {fitting[0].spec}, one of {len(entries)} entries of that name.")
    return require_loadable(fitting[0])


def require_loadable(entry: PublishedEntry) -> PublishedEntry:
    if entry.loadable:
        return entry
    if not entry.weights:
        raise InputError(f"{entry.spec} cannot be loaded: RobustBench has only its results. See {entry.link}")
    raise InputError(
        f"{entry.spec} cannot be loaded: robench lacks its architecture, {entry.architecture}. "
        "Build it in a factory of your own, and give that as --model file.py:factory"
    )


def _choices(entries: list[PublishedEntry]) -> str:
    return " or ".join(entry.spec for entry in entries)
