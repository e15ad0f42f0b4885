import csv
import os
import pickle

import pytest

from nnunet_mambaformer.errors import CaseError, InputError
from nnunet_mambaformer.utils import formatting, progress
from nnunet_mambaformer.utils.csv_writer import write_csv
from nnunet_mambaformer.utils.environment import override_environment
from nnunet_mambaformer.utils.format_version import check_format_version
from nnunet_mambaformer.utils.parallel import map_cases_collecting_errors


def test_formatting():
    assert [formatting.format_count(count, "case") for count in (0, 1, 1251)] == ["0 cases", "1 case", "1,251 cases"]
    assert formatting.format_shape([240, 12345, 0.48828125, 1.0]) == "240 × 12345 × 0.4883 × 1"
    assert list(map(formatting.format_duration, (59.4, 59.6, 7800))) == ["59 s", "1 min 0 s", "2 h 10 min"]
    assert list(map(formatting.format_bytes, (1, 1.5e9))) == ["1 MB", "1.5 GB"]
    assert list(map(formatting.format_name_list, ("cba", "edcba"))) == ["a, b, c", "a, b, c and 2 more"]


def test_csv_text_is_never_a_formula_and_numbers_stay_numbers(tmp_path):
    write_csv(tmp_path / "a.csv", ["=a", "b"], [{"=a": " @SUM(1)", "b": -0.5}, {"b": float("nan")}])
    rows = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    assert rows == [["'=a", "b"], ["' @SUM(1)", "-0.5"], ["", ""]]


def test_the_environment_is_restored_after_an_exception(monkeypatch):
    monkeypatch.setenv("EXISTING_VARIABLE", "old")
    expected = dict(os.environ)
    with pytest.raises(KeyError, match="new1"), override_environment(EXISTING_VARIABLE="new", NEW_VARIABLE="1"):
        raise KeyError(os.environ["EXISTING_VARIABLE"] + os.environ["NEW_VARIABLE"])
    assert os.environ == expected


@pytest.mark.parametrize(("version", "message"), [(3, "Upgrade"), (0, "invalid"), ("1", "invalid"), (None, "invalid")])
def test_unknown_format_versions_are_refused(version, message):
    check_format_version(1, 2, "file")
    with pytest.raises(InputError, match=message):
        check_format_version(version, 2, "file")


def test_an_input_error_stops_no_other_case_and_other_exceptions_propagate():
    def invert(number):
        if number < 0:
            raise CaseError("b", ["negative", "small"])
        return 1 / number

    results, errors = map_cases_collecting_errors(invert, {"a": 2, "b": -1, "c": 4}, "Inverting")
    assert results == {"a": 0.5, "c": 0.25}
    assert str(pickle.loads(pickle.dumps(errors["b"]))) == "Case b: negative\nCase b: small"
    with pytest.raises(ZeroDivisionError):
        map_cases_collecting_errors(invert, {"a": 0}, "Inverting")


def test_a_log_gets_rate_limited_lines_with_the_remaining_time(monkeypatch, capsys):
    clock = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with progress.ProgressDisplay(quiet=False).track_stage("Fold 0", lambda: 1) as report_progress:
        for step in range(4):
            clock[0] = 10 * step
            report_progress("steps", step, 3)
    assert capsys.readouterr().out.splitlines() == [
        "Fold 0 ...",
        "Fold 0: 2 of 3 steps, 10 s left (40 s in total)",
        "Fold 0: done in 30 s.",
    ]
