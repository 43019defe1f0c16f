"""The result of a suite as tables, as JUnit XML and as a Markdown summary."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from robench.progress import printable
from robench.render.formats import markdown_text, render
from robench.render.table import Cell, Table

if TYPE_CHECKING:
    from robench.results.gates import GateResult, SuiteResult

STYLES = {"passed": "green", "failed": "bold red", "inconclusive": "bold yellow"}
JUNIT_TAGS = {"failed": "failure", "inconclusive": "error"}
"""Not `skipped`, which CI shows as green."""


def gate_tables(gates: Sequence["GateResult"]) -> list[Table]:
    from robench.results.gates import BEFORE_LOST

    rows: list[list[str | Cell]] = []
    notes = []
    for gate in gates:
        reason, _, lost = gate.reason.partition(BEFORE_LOST)  # the list would make the table too wide
        rows.append([Cell(gate.outcome, STYLES[gate.outcome]), gate.gate, gate.subject, reason])
        notes += [f"{gate.subject}{BEFORE_LOST}{lost}"] if lost else []
    counts = Counter(gate.outcome.value for gate in gates)
    totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in STYLES if counts[outcome])
    return [Table(f"Gates: {totals}", ["Outcome", "Gate", "Applies to", "Reason"], rows, notes)] if rows else []


def summary(result: "SuiteResult", tables: Sequence[Table]) -> str:
    """`tables` end with that of the gates, which comes first here."""
    text = render([], [tables[-1], *tables[:-1]] if result.gates else tables, "markdown")
    return f"## {markdown_text(result.name)}: {result.outcome if result.gates else 'no gates'}\n\n{text}"


def unfinished_summary(name: str, reason: str) -> str:
    return f"## {markdown_text(name)}: did not finish\n\n{markdown_text(reason)}\n"


def junit(result: "SuiteResult") -> str:
    """A test case for each gate on each result."""
    cases = []
    for row in result.results:
        for gate in row.gates:
            case = _case(f"{result.name}.{row.model}", f"{gate.gate}: {gate.subject}", row.seconds / len(row.gates))
            details = "\n".join(map(printable, [gate.reason, *row.findings]))
            if tag := JUNIT_TAGS.get(gate.outcome):
                SubElement(case, tag, type=gate.outcome.value, message=printable(gate.reason)).text = details
            else:
                SubElement(case, "system-out").text = details
            cases.append(case)
    return _document(result.name, cases)


def unfinished_junit(name: str, reason: str) -> str:
    case = _case(name, "the run finishes", 0)
    SubElement(case, "error", type="unfinished", message=printable(reason))
    return _document(name, [case])


def _case(group: str, name: str, seconds: float) -> Element:
    return Element("testcase", classname=printable(group), name=printable(name), time=f"{seconds:.3f}")


def _document(name: str, cases: list[Element]) -> str:
    totals = {f"{tag}s": str(sum(case.find(tag) is not None for case in cases)) for tag in JUNIT_TAGS.values()}
    totals |= {"tests": str(len(cases)), "time": f"{sum(float(case.attrib['time']) for case in cases):.3f}"}
    root = Element("testsuites", totals, name="robench")
    SubElement(root, "testsuite", totals, name=printable(name), skipped="0").extend(cases)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
