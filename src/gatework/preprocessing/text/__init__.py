"""Converts texts to hashed features or token ids, and decodes tags and tokens."""
