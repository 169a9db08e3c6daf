"""Tables as people save them, and what they list: samples, pairs, matches or embeddings."""
