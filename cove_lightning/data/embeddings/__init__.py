"""Files of embeddings that were computed elsewhere."""
