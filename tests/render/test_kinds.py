import pytest

from robench.registry.card import Registered
from robench.render import kinds
from robench.render.formats import FORMATS, render
from robench.render.table import Table
from robench.results.analysis import DetectionResult, FileVerdict
from robench.results.attack import AttackResult, TransferResult
from robench.results.leaderboard import LeaderboardEntry
from robench.results.report import Comparison, Workload
from robench.results.training import TrainResult


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "kind",
    [
        AttackResult,
        TransferResult,
        DetectionResult,
        FileVerdict,
        LeaderboardEntry,
        Registered,
        TrainResult,
        Comparison,
        Workload,
    ],
)
@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_every_format_is_recognised_even_with_windows_line_ends(kind, form, tmp_path):
    record = kind.model_construct(**dict.fromkeys(kind.model_fields) | {"norm": "linf"})
    text = render([record], [Table("Title", ["a", "b"], [["1", "2"]])], form)
    (tmp_path / "report").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert kinds.REPORT.recognises(tmp_path / "report")
