"""Sampling and augmentation of training patches on the training device."""
