"""Results, and the JSON files that hold them: a list of `{"workload", "impl", "us"}`, some with `"recorded": true`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .workload import OURS

PUBLISHED = Path(__file__).parent / "results" / "h100.json"
PUBLISHED_CARD = "NVIDIA H100 80GB HBM3"


@dataclass(frozen=True)
class Result:
    """One implementation's time on one workload, or why there is none."""

    impl: str
    us: float | None = None
    rate: str = ""
    error: str = ""
    recorded: bool = False  # Timed in another run than baracuda was.


def with_recorded(results: Sequence[Result], earlier: Sequence[Result]) -> list[Result]:
    """Adds the earlier times of the peers that have none now."""
    timed = {OURS, *(result.impl for result in results if result.us is not None)}
    return [*results, *(replace(result, recorded=True) for result in earlier if result.impl not in timed)]


def merged(earlier: Mapping[str, list[Result]], run: Mapping[str, list[Result]]) -> dict[str, list[Result]]:
    """The run's rows replace the earlier ones, but for the peers that it did not time."""
    return {**earlier, **{name: with_recorded(results, earlier.get(name, [])) for name, results in run.items()}}


def load(path: Path) -> dict[str, list[Result]]:
    rows: dict[str, list[Result]] = {}
    try:
        for record in json.loads(path.read_text(encoding="utf-8")):
            result = Result(record["impl"], float(record["us"]), recorded="recorded" in record)
            rows.setdefault(record["workload"], []).append(result)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"expected {path} to be a list of records with workload, impl and us") from error
    return rows


def save(rows: Mapping[str, Sequence[Result]], path: Path) -> None:
    """Write the times that passed their check. The rename leaves a whole file if the run is killed."""
    records = [
        {"workload": name, "impl": result.impl, "us": round(result.us, 2)}
        | ({"recorded": True} if result.recorded else {})
        for name, results in rows.items()
        for result in results
        if result.us is not None
    ]
    draft = path.with_name(path.name + ".part")
    draft.write_text("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n", encoding="utf-8")
    draft.replace(path)
