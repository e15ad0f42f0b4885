"""Metrics, the threshold search, statistics and the report. This package does not import torch."""
