"""A training run as a table and as curves."""

from robench.render.attack import CHECKS, verdict_cell
from robench.render.command import nearby
from robench.render.plots import Figure, literal, new_figure
from robench.render.table import Cell, Columns, Table, from_columns, percent, percent_range
from robench.results.attack import AttackResult
from robench.results.training import BeforeAndAfter, TrainResult


def training_tables(result: TrainResult) -> list[Table]:
    comparison = result.comparison
    return [summary(result), *([before_and_after(result, comparison)] if comparison and comparison.after else [])]


def before_and_after(result: TrainResult, comparison: BeforeAndAfter) -> Table:
    stages = {"before": comparison.before, "after": comparison.after}
    rows = [(stage, row) for stage, row in stages.items() if row]
    classes = {"before": comparison.base_classes, "after": comparison.classes}
    columns: Columns[tuple[str, AttackResult]] = {
        "Stage": lambda pair: pair[0],
        "Model": lambda pair: nearby(pair[1].model),
        "Classes": lambda pair: f"{classes[pair[0]]:,}",
        "Clean": lambda pair: percent(pair[1].clean_accuracy),
        "Clean 95%": lambda pair: percent_range(pair[1].clean_interval),
        "Robust": lambda pair: Cell(percent(pair[1].robust_accuracy), "bold"),
        "Robust 95%": lambda pair: percent_range(pair[1].interval),
        CHECKS: lambda pair: verdict_cell(pair[1].verdict),
    }
    notes = [f"{row.model}: {finding}" for _, row in rows for finding in row.findings]
    if not comparison.before:
        notes.append(
            f"{result.base} cannot be scored on these images, as it does not know all their classes. "
            "If it should, check --class-map and the preprocessing."
        )
    elif comparison.restricted_clean_accuracy is not None:
        notes.append(
            f"The old model chooses among {comparison.base_classes:,} classes. Among only these "
            f"{comparison.classes:,}, its clean accuracy is {percent(comparison.restricted_clean_accuracy)}."
        )
    last = rows[-1][1]
    title = f"Before and after: {last.samples:,} held-out images of {last.dataset}, {last.attack} at {last.threat}"
    return from_columns(title, rows, columns, notes, text=["Stage", "Model", CHECKS])


def summary(result: TrainResult) -> Table:
    best, last = result.history[result.best_epoch - 1], result.history[-1]
    kept = [
        ("best", result.model, best, result.clean_accuracy),
        ("last", result.last_model, last, result.last_clean_accuracy),
    ]
    headers = ["Checkpoint", "Model", "Epoch", "Val. clean", "Val. robust", "Val. ECE", "Test clean"]
    rows = [
        [kind, name, str(e.epoch), *map(percent, (e.clean_accuracy, e.robust_accuracy, e.calibration_error, accuracy))]
        for kind, name, e, accuracy in kept
    ]
    notes = [
        f"Val. robust is a quick estimate ({_validation_attack(result)}). For a reliable result: "
        f"robench attack --model {result.model} --norm {result.recipe['norm']} --eps {result.recipe['eps']}",
        f"The log and the curves are in {nearby(result.folder)}",
        f"To find the weights: robench models show {result.model}",
    ]
    if result.catastrophic_overfitting:
        notes.insert(
            0,
            f"Catastrophic overfitting began in epoch {result.catastrophic_overfitting}: "
            "later weights only seem robust. Use more attack steps or more noise.",
        )
    return Table(_title(result), headers, rows, notes, headers[2:])


def curves(result: TrainResult) -> Figure:
    panels: dict[str, dict[str, str | None]] = {
        "Accuracy (%)": {
            "clean_accuracy": "validation, clean",
            "robust_accuracy": f"validation, {_validation_attack(result)}",
            "train_accuracy": "training examples",
        },
        "Training loss": {"loss": None},
        "Validation calibration error (%)": {"calibration_error": None},
    }
    figure = new_figure(12, 4)
    figure.suptitle(literal(f"{result.model}: {_title(result)}"))
    epochs = [epoch.epoch for epoch in result.history]
    for axes, (title, lines) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for field, label in lines.items():
            scale = 100 if "%" in title else 1
            axes.plot(epochs, [getattr(epoch, field) * scale for epoch in result.history], ".-", label=label)
        axes.axvline(result.best_epoch, color="grey", linestyle=":", label="best checkpoint")
        if result.catastrophic_overfitting:
            axes.axvline(result.catastrophic_overfitting, color="red", linestyle="--", label="catastrophic overfitting")
        axes.set(title=title, xlabel="Epoch", ylim=(0, None))
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def _title(result: TrainResult) -> str:
    extras = "".join(f" + {extra.upper()}" for extra in ("awp", "ema", "fsr") if result.recipe[extra])
    model, dataset = nearby(result.base or result.architecture), nearby(result.dataset)
    return f"{model} on {dataset}, {result.recipe['method']} training{extras}"


def _validation_attack(result: TrainResult) -> str:
    return f"{result.recipe['validation_steps']} steps of CW at {result.recipe['norm']} {result.recipe['eps']}"
