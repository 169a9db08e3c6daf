"""Benchmarks and users' data, in one schema: an input column, `identity`, and perhaps `group` and `sample_id`."""
