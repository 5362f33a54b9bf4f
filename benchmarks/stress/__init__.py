"""Random problems against the reference, run in the ways that a server runs them: `python -m benchmarks.stress`."""
