"""Image geometry, file I/O and overlays. Independent of BraTS and torch."""
