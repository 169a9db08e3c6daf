"""Writes and reads files on disk. It knows nothing of what they hold."""
