"""The code that runs on the GPU: compared with nnU-Net on a CPU, and run on fake CUDA tensors."""

from types import SimpleNamespace

import pytest
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_mambaformer.inference.confidence import FoldAgreement
from nnunet_mambaformer.inference.preprocessing import convert_logits_to_labels, download_prediction
from nnunet_mambaformer.model import sliding_window

CLASSES = LabelManager({"background": 0, "a": 1, "b": 2}, None)
REGIONS = LabelManager({"background": 0, "a": [1, 2, 3], "b": [1, 3], "c": [3]}, [2, 1, 3])
SHAPE, PATCH_SIZE = (12, 7, 13), (8, 8, 8)


class TransferRecorder(TorchDispatchMode):
    """Record the destination, dtype and shape of each copy between devices."""

    def __init__(self):
        super().__init__()
        self.transfers = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        source = arguments[0] if arguments else None
        if isinstance(result, torch.Tensor) and isinstance(source, torch.Tensor) and result.device != source.device:
            self.transfers.append((result.device.type, result.dtype, tuple(result.shape)))
        return result


@pytest.mark.parametrize("labels", [CLASSES, REGIONS])
def test_labels_equal_nnunets_including_ties(labels):
    logits = torch.randint(-2, 3, (3, *SHAPE), generator=torch.Generator().manual_seed(0)).float()
    actual = convert_logits_to_labels(logits, labels.regions_class_order)
    assert actual.dtype == torch.uint8 and torch.equal(
        actual.long(), labels.convert_logits_to_segmentation(logits).long()
    )


@pytest.mark.parametrize("labels", [CLASSES, REGIONS])
@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.parametrize("probabilities", [False, True])
def test_a_case_is_uploaded_and_downloaded_once_on_cuda(monkeypatch, labels, probabilities):
    """A fake tensor has no values, so any read by the host raises an exception."""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**34, 2**34))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(sliding_window, "_get_gaussian", lambda size, device: torch.ones(size, device=device))
    properties = dict.fromkeys(("shape_before_cropping", "shape_after_cropping_and_before_resampling"), SHAPE)
    with FakeTensorMode():
        networks = [nn.Conv3d(2, 3, 1, device="cuda") for _ in range(2)]
        with TransferRecorder() as recorder:
            agreement = FoldAgreement(len(networks), labels.has_regions)
            options = {"mirror_axes": (0, 2), "keep_on_device": True, "on_network_output": agreement.add_logits}
            logits = sliding_window.predict_logits(networks, torch.empty(2, *SHAPE), PATCH_SIZE, **options)
            download_prediction(SimpleNamespace(properties=properties), logits, labels, probabilities, agreement)
    download = ("cpu", torch.float32, (3, *SHAPE)) if probabilities else ("cpu", torch.uint8, SHAPE)
    assert [transfer for transfer in recorder.transfers if transfer[2]] == [
        ("cuda", torch.float32, (2, *SHAPE)),
        download,
    ]
    assert len(recorder.transfers) == 5  # With the three scalars of a Prediction.
