"""Draws plain data as text, pages and plots. It imports neither `Report` nor `Verifier`."""
