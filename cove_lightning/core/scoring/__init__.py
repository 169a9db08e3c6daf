"""Exact scores of pairs, and the passes over many pairs that never hold the whole matrix."""
