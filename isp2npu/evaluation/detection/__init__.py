"""Decoding detection heads, and non-maximum suppression."""
