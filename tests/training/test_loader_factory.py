import multiprocessing

import torch

from nnunet_mambaformer import MambaFormer3D, NetworkSettings
from nnunet_mambaformer.training.data.loader_factory import _start_workers


class SumDataset(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return {"data": torch.full((2**18,), float(index)).sum()}  # Large enough for torch to share among threads.


def test_workers_start_before_the_first_batch_and_survive_the_cpu_kernels():
    MambaFormer3D(4, 3, NetworkSettings(widths=(16, 16, 16, 16)))(torch.zeros(1, 4, 16, 16, 16))
    before = set(multiprocessing.active_children())
    batches = _start_workers(SumDataset(), 3, 2, torch.device("cpu"))
    workers = set(multiprocessing.active_children()) - before
    assert len(workers) == 2
    assert [next(batches)["data"] for _ in range(3)] == [index * 2**18 for index in (3, 4, 5)]
    batches.close()
    assert not any(worker.is_alive() for worker in workers)
