"""Races fastops against its peers. Run `python -m benchmarks --help` from the checkout."""
