"""The report of `attack`, of `corruptions` or of a suite: one page that a reader who did not run it can follow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from robench.attacks.findings import Finding
from robench.render.attack import attack_tables, median_text
from robench.render.checkpoints import as_shown
from robench.render.checks import checks_tables
from robench.render.command import attack_commands, explain_command, nearby
from robench.render.corruptions import corruption_heat_maps, corruption_tables, wide_corruption_tables
from robench.render.curves import robustness_curves
from robench.render.labels import (
    budget_text,
    early_stop_note,
    family_text,
    first_synonym,
    images_text,
    magnification,
    norm_name,
    radius_text,
    threat_text,
)
from robench.render.page import Command, Folded, Gallery, Part, Section, Text, Tile, page
from robench.render.plots import model_colours
from robench.render.suite import gate_tables
from robench.render.table import Table, grouped, percent, percent_range
from robench.render.wide_attacks import wide_attack_tables
from robench.results.attack import WORST_CASE, AttackResult, headline_rows
from robench.results.attack_labels import attack_label
from robench.results.gates import Gates, Outcome, overall
from robench.results.per_image import Example

MOST_EXAMPLES = 24
"""On the whole page. One of pure noise takes 150 kB."""
MOST_ROWS, MOST_RADII_IN_WORDS = 6, 3
MOST_CLASSES, WORST_CLASSES = 20, 10
MOST_CLASS_CELLS = 20_000
"""In the folded tables of all classes, on the whole page."""
GATE_STYLES = {Outcome.PASSED: "good", Outcome.FAILED: "bad", Outcome.INCONCLUSIVE: "warning"}

Rows = list[AttackResult]


def attack_page(
    results: Sequence[AttackResult],
    *,
    title: str | None = None,
    wide: bool = False,
    commands: Sequence[str] = (),
    gates: Gates = (),
) -> str:
    """`commands` repeat the run, by default with `robench attack`."""
    commands, results = commands or attack_commands(results), as_shown(results)
    rows, means = [row for row in results if not row.corruptions], [row for row in results if row.corruptions]
    models = list(dict.fromkeys(row.group for row in results))
    when = max(datetime.fromisoformat(row.created) for row in results)
    lead = [Text(f"Measured on {when:%Y-%m-%d at %H:%M} UTC with robench {results[0].environment['robench']}.", "note")]
    lead += [*_gate_summary(gates), *map(_sentence, grouped(headline_rows(rows), _of_group).values())]
    lead += map(_corruptions_sentence, means)
    tested = [_tested(*pair) for pair in _evaluations(results).items()]
    sections = [
        Section("Gates", list(_gates(gates))),
        *(_attack_sections(rows, wide) if rows else []),
        Section("Common corruptions", _corruptions(means, wide) if means else []),
        Section("What was tested", tested if len(tested) == 1 else [Folded(one.title, [one]) for one in tested]),
        Section("Repeat it", [*map(Command, commands)]),
    ]
    subject = ", ".join(models) if len(models) <= 3 else f"{len(models)} models"
    return page(title or f"{'Adversarial' if rows else 'Corruption'} robustness of {subject}", lead, sections)


def _attack_sections(rows: Rows, wide: bool) -> list[Section]:
    by_model = list(grouped(headline_rows(rows), lambda row: (row.model, row.dataset, family_text(row))).values())
    tables: list[Part] = [*attack_tables([row.model_copy(update={"per_class": None}) for row in rows])]
    if wide or len(rows) > MOST_ROWS:
        tables = [*(one.table() for one in wide_attack_tables(rows)), Folded("Every result, with its interval", tables)]
    colours = model_colours(row.group for row in rows)
    curves = grouped(rows, lambda row: (row.dataset, family_text(row))).values()
    return [
        Section("Results", [*tables, *(robustness_curves(its, colours) for its in curves)]),
        Section("By class", list(_classes(by_model))),
        Section("Examples", _galleries(by_model)),
        Section("Checks", checks_tables(_evaluations(rows))),
    ]


def _corruptions(means: Rows, wide: bool) -> list[Part]:
    tables = [one.table() for one in wide_corruption_tables(means)] if wide else []
    return [*tables, corruption_heat_maps(means), *corruption_tables(means)]


def _evaluations(rows: Sequence[AttackResult]) -> dict[str, Rows]:
    return grouped(rows, lambda row: f"{row.model} on {row.dataset}{budget_text(row)}")


def _corruptions_sentence(row: AttackResult) -> Text:
    return Text(
        f"Under {threat_text(row)}, {row.model} has a mean accuracy of {percent(row.robust_accuracy, 1)} "
        f"(95% interval {percent_range(row.interval)}) on {images_text(row.samples)} of {row.dataset}.",
        "lead",
    )


def _of_group(row: AttackResult) -> tuple[str, str, int, str]:
    return row.group, row.dataset, row.samples, family_text(row)


def _sentence(rows: Rows) -> Text:
    first, attacks = rows[0], list(dict.fromkeys(_attacks(row) for row in rows))
    clean = _share(first.clean_accuracy, first.clean_mean, first.clean_std)
    kept = []
    radii = list({row.threat: row for row in rows if row.eps}.values())
    for row in radii if len(radii) <= MOST_RADII_IN_WORDS else [radii[0], radii[-1]]:
        interval = "" if row.robust_mean is not None else f" (95% interval {percent_range(row.interval)})"
        kept.append(
            f"{_share(row.robust_accuracy, row.robust_mean, row.robust_std)}{interval} at ε = {radius_text(row)}"
        )
    text = f"{first.group} classifies {clean} of {images_text(first.samples)} of {first.dataset} correctly"
    if kept:
        listed = " and ".join(filter(None, [", ".join(kept[:-1]), kept[-1]]))
        text += f". Under {' and '.join(attacks)} in {family_text(first)}, its accuracy is {listed}"
    if first.radii and first.median_distance is not None and not first.checkpoints:
        text += f". The median of its smallest perturbations is {median_text(first)}"
    if first.checkpoints and first.robust_mean is not None:
        text += f" (mean ± standard deviation over {len(first.checkpoints.weights)} checkpoints)"
    for note in early_stop_note(rows):
        text += f". {note.removesuffix('.')}"
    if any(row.verdict == "suspect" for row in rows):
        return Text(f"{text}. This result is suspect: the checks below found that it may be too high.", "warning")
    if first.access:
        return Text(f"{text}. {Finding.QUERIES_ONLY.value}", "lead")
    if kept and any(row.weak for row in rows):
        kind = "weak" if first.target is None else "targeted"
        return Text(f"{text}. Only {kind} attacks ran, so this may overstate its robustness.", "warning")
    return Text(f"{text}.", "lead")


def _attacks(row: AttackResult) -> str:
    return f"the worst of {len(row.repeat['attack'])} attacks" if row.attack == WORST_CASE else attack_label(row)


def _share(own: float, mean: float | None, std: float | None) -> str:
    return percent(own, 1) if mean is None or std is None else f"{100 * mean:.1f} ± {percent(std, 1)}"


def _gate_summary(gates: Gates) -> list[Text]:
    if not (outcomes := [gate.outcome for _, gate in gates]):
        return []
    outcome = overall(outcomes)
    which = f"{outcomes.count(outcome)} of {len(outcomes)} gates" if len(outcomes) > 1 else "The gate"
    verb = outcome if outcome is not Outcome.INCONCLUSIVE else "could not be decided"
    return [Text(f"{which} {verb}.", GATE_STYLES[outcome])]


def _gates(gates: Gates) -> Iterator[Part]:
    yield from (replace(table, title="") for table in gate_tables([gate for _, gate in gates]))
    for row, gate in gates:
        if gate.lost:
            names = ", ".join(image.file or str(image.index) for image in gate.lost)
            parts: list[Part] = [
                Text(names, "note"),
                Text("To look at the first:"),
                Command(explain_command(row, gate)),
            ]
            yield Folded(f"The images lost by {gate.subject}", parts)


def _classes(by_model: list[Rows]) -> Iterator[Part]:
    """The least robust first, by the sum over ε."""
    room = MOST_CLASS_CELLS
    for rows in by_model:
        first, each = rows[0], zip(*(row.images.by_class() for row in rows), strict=True)
        classes = sorted(each, key=lambda own: sum(one.robust_correct for one in own) / own[0].samples)
        headers = ["Class", "Images", "Clean", *(f"ε = {radius_text(row)}" for row in rows)]
        lines = []
        for own in classes:
            counts = [own[0].clean_correct, *(one.robust_correct for one in own)]
            lines.append([own[0].name, f"{own[0].samples:,}", *(percent(n / own[0].samples, 1) for n in counts)])
        title = f"{first.model} on {first.dataset}, {family_text(first)}"
        parts: list[Part] = [Table(title, headers, lines, ["The least robust class comes first."], headers[1:])]
        if len(lines) > MOST_CLASSES:
            note = f"The {WORST_CLASSES} least robust of {len(lines):,} classes."
            room -= len(lines) * len(headers)
            every = [Folded("All classes", [Table("", headers, lines, (), headers[1:])])] if room >= 0 else []
            parts = [Table(title, headers, lines[:WORST_CLASSES], [note], headers[1:]), *every]
        yield from parts if len(by_model) <= 2 else [Folded(title, parts)]


def _galleries(by_model: list[Rows]) -> list[Part]:
    """For each model, at the smallest ε that broke enough images to fill its share of the page."""
    count = max(MOST_EXAMPLES // len(by_model), 1)
    chosen = [max(rows, key=lambda row: min(len(row.images.examples), count, 3)) for rows in by_model]
    galleries: list[Part] = [
        Gallery(
            f"{row.model} on {row.dataset}, {threat_text(row)}",
            [_figure(row, example) for example in row.images.examples[:count]],
        )
        for row in chosen[:MOST_EXAMPLES]
        if row.images.examples
    ]
    if not galleries:
        return [Text("The attack broke no image.")]
    return [
        Text(
            "A sample of the images that were classified correctly until the attack. Perturbations are magnified.",
            "note",
        ),
        *galleries,
    ]


def _figure(row: AttackResult, example: Example) -> tuple[str, list[Tile]]:
    image = row.image(example.row)
    return image.file or f"Image {image.index}", [
        Tile(example.clean, "clean", first_synonym(image.prediction_name)),
        Tile(example.perturbation, "perturbation", magnification(example.amplification)),
        Tile(example.adversarial, "adversarial", first_synonym(image.adversarial_prediction_name), "wrong"),
    ]


def _tested(title: str, rows: Rows) -> Table:
    row, given = rows[0], rows[0].repeat
    mean, std = (", ".join(f"{value:g}" for value in given.get(key) or ()) for key in ("mean", "std"))
    versions = ", ".join(f"{name} {row.environment[name]}" for name in ("robench", "torch"))
    attacked = [one for one in rows if not one.corruptions]
    radii = {
        norm: dict.fromkeys(radius_text(one) for one in its)
        for norm, its in grouped(attacked, lambda one: one.norm).items()
    }
    threats = [f"{norm_name(norm)} ε = {', '.join(its)}{budget_text(row)}" for norm, its in radii.items()]
    facts = {
        "Model": nearby(given.get("model") or given.get("arch") or "given in Python"),
        "Weights": given.get("weights") and f"{Path(given['weights']).name}, SHA-256 {row.weights_digest}",
        "Model checksum": row.model_checksum[:16],
        "Images": f"{row.samples:,} of {row.dataset}" + (f", {given['part']} part" if "part" in given else ""),
        "Data fingerprint": row.data_fingerprint[:16],
        "Model input": row.input,
        "Normalisation": (mean or std) and f"mean {mean or 0}; standard deviation {std or 1}",
        "Threat model": "; ".join([*threats, *(threat_text(one) for one in rows if one.corruptions)]),
        "Attacks": ", ".join(dict.fromkeys(attack_label(one) for one in attacked if one.attack != WORST_CASE)),
        "Seed": str(row.seed),
        "Run on": f"{row.environment['device']} ({row.environment['processor']}), {versions}",
    }
    return Table(title, ["Setting", "Value"], [[name, value] for name, value in facts.items() if value])
