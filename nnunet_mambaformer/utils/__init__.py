"""Helpers that depend on no imaging library, nnU-Net or torch."""
