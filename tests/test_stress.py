"""The stress run passes where the ops are right, and reports a wrong result so that it can be replayed."""

import re

import pytest

import baracuda as bc
from benchmarks.stress import ops
from benchmarks.stress.__main__ import main
from benchmarks.stress.trials import FAMILIES, run_trial
from benchmarks.stress.ways import WAYS

ELEMENTS = 1 << 14


def trials_of(family):
    return range(FAMILIES.index(family), len(FAMILIES) * len(WAYS), len(FAMILIES))


def assert_passes_in_every_way(family, device):
    outcomes = [run_trial(device, 0, number, ELEMENTS) for number in trials_of(family)]
    assert [outcome.failure for outcome in outcomes] == [""] * len(WAYS)
    assert len({outcome.way for outcome in outcomes}) == len(WAYS)


@pytest.mark.parametrize("family", dict.fromkeys(FAMILIES), ids=lambda family: family.__name__)
def test_each_family_on_cpu(family):
    assert_passes_in_every_way(family, bc.device("cpu"))


def test_the_quickest_to_compile_on_a_gpu(gpu):
    assert_passes_in_every_way(ops.merge, gpu)


def test_processes_share_the_trials(capsys):
    assert main(["--device=cpu", "--jobs=2", "--seconds=0"]) == 0
    assert "2 of 2 trials passed" in capsys.readouterr().out


@pytest.mark.parametrize("number", trials_of(ops.linear))
def test_a_wrong_result_is_reported_and_can_be_replayed(number, monkeypatch, capsys):
    def off_by_a_tenth(x, weight, stream=None, **options):
        return x.device.array(1.1 * bc.reference.linear(x, weight, **options), x.dtype)

    monkeypatch.setattr(bc.dense, "linear", off_by_a_tenth)
    assert main(["--device=cpu", "--seed=5", f"--trial={number}"]) == 1
    report = capsys.readouterr().out
    assert "of result 0 are off" in report
    assert main([*re.search(r"replay: .*stress (.*) N", report)[1].split(), str(number)]) == 1
    assert capsys.readouterr().out == report
