"""Open-set identification (1:N): the galleries that an evaluation draws, and their DIR and FPIR."""
