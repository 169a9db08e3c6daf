"""Text, pages and plots, from the records of a report. It imports neither `Report` nor `Verifier`."""
