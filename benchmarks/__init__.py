"""Timings of attnzoo beside its peers. docs/performance.md says how to run them."""
