"""Scores, ranks and budgets. Nothing here knows of Lightning, files or plots."""
