"""The deployable verifier, and its stored form."""
