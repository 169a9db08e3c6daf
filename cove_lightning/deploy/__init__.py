"""What users deploy: the verifier and the gallery, and what those share."""
