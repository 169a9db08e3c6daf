"""Hugging Face models, and users' own, as encoders."""
