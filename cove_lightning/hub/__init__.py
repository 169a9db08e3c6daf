"""Moves files, to disk and to the Hugging Face Hub. It knows nothing of what they hold."""
