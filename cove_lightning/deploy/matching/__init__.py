"""`Matching`: a list of matches between two tables, or within one, with few wrong ones."""
