import pytest

from baracuda import conformance


@pytest.mark.parametrize("case", conformance.all_cases(), ids=lambda case: case.name)
def test_case(case, device):
    outcome = conformance.check(case, device)
    assert outcome.passed, outcome
