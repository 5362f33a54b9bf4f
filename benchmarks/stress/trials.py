"""A trial is a problem and a way to run it. Both follow from the seed and the trial's number alone."""

import functools
import traceback
from collections.abc import Callable
from typing import NamedTuple

import baracuda as bc

from .attention import attention
from .ops import OPS
from .problem import Dice, Draw, Mismatch, Problem
from .ways import WAYS

# A third of the trials are attention's.
FAMILIES: list[Callable[[Draw], Problem]] = [
    x for pair in zip(OPS[::2], OPS[1::2], strict=True) for x in (attention, *pair)
]
# Trial n has form n % FORMS. So each of 16 processes that take turns compiles for 9 forms only.
FORMS = 144
# A long run moves on to other forms after so many trials of each.
_TRIALS_A_FORM = 24


class Outcome(NamedTuple):
    number: int
    family: str
    way: str
    # Empty if the trial passed.
    failure: str


def default_elements(device: bc.Device) -> int:
    return 1 << (15 if device.backend == "cpu" or device.limits.software else 23)


def run_trial(device: bc.Device, seed: int, number: int, elements: int) -> Outcome:
    turn, form = divmod(number, FORMS)
    family, way = (
        FAMILIES[form % len(FAMILIES)],
        WAYS[(turn + form // len(FAMILIES) + form % len(FAMILIES)) % len(WAYS)],
    )

    @functools.cache
    def variant(index: int) -> Problem:
        dice = Dice(seed, 0, form, turn // _TRIALS_A_FORM), Dice(seed, 1, number), Dice(seed, 2, number, index)
        return family(Draw(*dice, elements))

    label = failure = ""
    try:
        label = variant(0).label
        way(device, variant, Dice(seed, 3, number))
    except Mismatch as mismatch:
        failure = f"{label}\n{mismatch}"
    except Exception:  # Every problem is valid, so a refusal is a failure too.
        failure = f"{label}\n{traceback.format_exc(-4).rstrip()}"
    return Outcome(number, family.__name__, way.__name__, failure)
