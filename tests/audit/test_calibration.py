"""On a model with a planted circuit, no test of the audit says what is false."""

from collections import Counter

import pytest

from benchmarks.calibration import cases, grade, outcomes


@pytest.mark.parametrize("case", list(cases(seed=100)), ids=lambda case: case.name)
def test_each_outcome_is_right_or_inconclusive(case):
    grades = {test: grade(case, test, outcome) for test, outcome in outcomes(case, 100).items()}
    assert [test for test in grades if grades[test] == "wrong"] == []
    assert Counter(grades.values())["inconclusive"] <= 1, grades
