"""Timings beside peers. This file keeps a dependency's stray `benchmarks` package from hiding the folder."""
