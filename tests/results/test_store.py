import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robench import progress
from robench.results.record import Record, store_run, stored_records
from robench.results.statistics import paired_p_value


class Row(Record):
    value: int


@given(st.integers(0, 40), st.integers(0, 40))
def test_the_paired_test_is_the_tail_of_a_fair_coin(lost, gained):
    def at_least(count):
        return sum(math.comb(lost + gained, heads) for heads in range(count, lost + gained + 1)) / 2 ** (lost + gained)

    assert paired_p_value(lost, gained, one_sided=True) == pytest.approx(at_least(lost))
    assert paired_p_value(lost, gained) == pytest.approx(min(1, 2 * at_least(max(lost, gained))))


def test_runs_read_back_oldest_first():
    assert stored_records("trial", Row) == []
    store_run("trial", [Row(value=1), Row(value=2)])
    store_run("trial", [Row(value=3)])
    assert stored_records("trial", Row) == [Row(value=1), Row(value=2), Row(value=3)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"schema": 1, "resu', "damaged"),
        (b"\xff\xfe\x00", "damaged"),
        (b"[]", "damaged"),
        (b"[" * 100_000, "damaged"),
        (b'{"schema": 2, "results": []}', "upgrade robench"),
        (b'{"schema": 1, "results": [{"value": "x"}]}', "value: "),
    ],
    ids=["cut short", "binary", "a list", "deep", "newer", "other rows"],
)
def test_a_bad_file_is_named_and_hides_no_other(home, content, cause, capsys):
    store_run("trial", [Row(value=1)])
    (home / "results/trial" / "bad.json").write_bytes(content)
    with progress.shown():
        assert stored_records("trial", Row) == [Row(value=1)]
    message = capsys.readouterr().err
    assert "bad.json" in message and cause in message
