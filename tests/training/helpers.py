import sys
from unittest import mock

import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import predict_entry_point
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_mambaformer.nnunet_compat import IS_NNUNET_2_9, find_checkpoint, load_checkpoint
from nnunet_mambaformer.training.trainer import nnUNetTrainerMambaFormer3D
from tests.fixtures import TRAINER

CPU = torch.device("cpu")
requires_nnunet_2_9 = pytest.mark.skipif(not IS_NNUNET_2_9, reason="requires nnU-Net 2.9")


class Interrupted(BaseException):
    pass


def interrupt_at(epoch, step):
    """A context in which training is interrupted just before this step."""
    train_step = nnUNetTrainerMambaFormer3D.train_step

    def step_or_stop(self, batch):
        if (self.current_epoch, len(self.epoch_outputs)) == (epoch, step):
            raise Interrupted
        return train_step(self, batch)

    return mock.patch.object(nnUNetTrainerMambaFormer3D, "train_step", step_or_stop)


def allow_distributed_cpu():
    """A context in which a trainer can be built on a CPU in a process group. nnU-Net would require CUDA."""
    initialize = nnUNetTrainer.__init__

    def initialize_on_cpu(self, plans, configuration, fold, dataset_json, device):
        with mock.patch("torch.cuda.set_device"):
            initialize(self, plans, configuration, fold, dataset_json, torch.device("cuda"))
        self.device = device

    return mock.patch.object(nnUNetTrainer, "__init__", initialize_on_cpu)


def create_trainer(workspace, trainer=TRAINER, fold=0, continue_training=False):
    return get_trainer_from_args(workspace.dataset, "tiny", fold, trainer, "nnUNetPlans", continue_training, CPU)


def read_log(model, fold=0):
    return "".join(path.read_text() for path in sorted(model.glob(f"fold_{fold}/training_log*")))


def read_checkpoint(model, name="final", fold=0):
    return load_checkpoint(find_checkpoint(model / f"fold_{fold}", name))


def have_equal_weights(first, second):
    first, second = first["network_weights"], second["network_weights"]
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def run_entry_point(entry, *arguments):
    """Call one of nnU-Net's commands in this process."""
    with mock.patch.object(sys, "argv", ["command", *map(str, arguments)]):
        entry()


def run_nnunet_predict(workspace, output, trainer=TRAINER, configuration="tiny", folds=(0,)):
    """nnUNetv2_predict on the first training case. Returns the files that it wrote."""
    images = output.with_name(f"{output.name}_input")
    images.mkdir()
    for image in workspace.raw.glob("imagesTr/*001*_000?.nii.gz"):
        (images / image.name).write_bytes(image.read_bytes())
    options = ["-d", workspace.dataset, "-c", configuration, "-tr", trainer, "-f", *folds, "-i", images, "-o", output]
    threads = torch.get_num_threads()
    with workspace.set_environment(), mock.patch("multiprocessing.cpu_count", return_value=threads):
        run_entry_point(predict_entry_point, *options, "-device", "cpu", "-npp", 0, "-nps", 0, "--disable_tta")
    return sorted(output.glob("*.nii.gz"))
