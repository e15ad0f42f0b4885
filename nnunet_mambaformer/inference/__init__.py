"""Model files, and inference on new cases."""
