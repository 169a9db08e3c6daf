"""Draws, the engine, the compared rules and diagnostics."""
