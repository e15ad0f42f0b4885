"""Discover, validate, split and convert cases. Independent of torch."""
