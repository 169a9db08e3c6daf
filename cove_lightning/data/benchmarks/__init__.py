"""The six benchmarks, from their Hub mirrors or their official archives."""
