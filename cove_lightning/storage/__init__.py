"""Writes and reads files on disk, and tells its own files from those of the user."""
