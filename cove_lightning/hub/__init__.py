"""Talks to the Hugging Face Hub. It knows nothing of what the files hold."""
