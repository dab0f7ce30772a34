"""fluxlike beside its peers, on one machine. Run `python -m benchmarks --help`."""
