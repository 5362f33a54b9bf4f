"""Each case passes on each device, and would not if its results were wrong."""

import numpy as np
import pytest
from stand_in import H100, StandIn

from baracuda import conformance
from baracuda.conformance.cases import large, recurrent


def wrong_results(exact):
    """Zeros, and the result with its largest values 10% off. Where zeros are right, a small number is not."""
    sizes = np.where(np.isfinite(exact), np.abs(exact), 0)
    if exact.any():
        yield np.zeros_like(exact)
    if sizes.any():
        yield from (np.where(sizes == sizes.max(), factor * exact, exact) for factor in (0.9, 1.1))
    elif exact.size:
        yield np.full_like(exact, 1e-6)


def strict(comparisons):
    for comparison in comparisons:
        # With no tolerance, any difference fails.
        if allowed := comparison.allowed():
            exact = np.asarray(comparison.exact, np.float64)
            for wrong in wrong_results(exact):
                assert conformance.distance(wrong, exact) > allowed, f"{comparison.label} allows an error of {allowed}"
        yield comparison


@pytest.mark.parametrize("case", conformance.all_cases(), ids=lambda case: case.name)
def test_case(case, device):
    outcome = conformance.check(conformance.Case(case.name, lambda device: strict(case.run(device))), device)
    assert outcome.passed, outcome


def test_tolerances_for_tensor_cores_are_strict_too():
    """The recurrent ops have another plain implementation there, which a machine with no GPU would never use."""
    for case in recurrent.CASES + [case for case in large.CASES if case.name.endswith("looping-chunks")]:
        assert list(strict(case.run(StandIn(H100))))


def test_a_loose_tolerance_is_noticed():
    with pytest.raises(AssertionError, match="allows an error"):
        list(strict([conformance.Comparison("loose", np.float32([4, 1]), [4.0, 1.0], [4.0, 1.25])]))
