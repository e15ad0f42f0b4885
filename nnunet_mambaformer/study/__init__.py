"""`run` and `demo`: a resumable cross-validation study. Only the modules in `tasks` import torch."""
