"""Decoding images, clips and texts, and doubting those that say nothing."""
