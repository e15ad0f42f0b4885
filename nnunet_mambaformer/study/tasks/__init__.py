"""The stages that run in worker processes. Each task takes a progress callback and JSON-serializable arguments."""
