"""Benchmarks of optstep and comparable systems (peers). Run `python -m benchmarks --help`."""
