"""nnU-Net's predictor as an exact reference."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from nnunetv2.inference import predict_from_raw_data


@contextmanager
def patch_nnunet_to_float32():
    """Make the predictor sum tiles in float32; float16 rounds the logits in the corners to integers."""
    gaussian = partial(predict_from_raw_data.compute_gaussian, dtype=torch.float32)
    with (
        mock.patch("torch.half", torch.float32),
        mock.patch.object(predict_from_raw_data, "compute_gaussian", gaussian),
    ):
        yield
