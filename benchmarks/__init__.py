"""Times baracuda beside its peers: `python -m benchmarks --help`."""
