"""BraTS editions, label numberings, grades and postprocessing. Nothing here imports torch."""
