"""Overlap, surface-distance and lesion-wise metrics on run-length encoded masks."""
