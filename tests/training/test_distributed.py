"""Two gloo ranks, as on two nodes: each has local rank 0, so only the global rank distinguishes them."""

import json
import os
import subprocess
import sys

import pytest
import torch

from nnunet_mambaformer.utils.filesystem import read_json
from tests.fixtures import TRAINER
from tests.training.helpers import read_checkpoint, read_log

RANK_SCRIPT = """
import signal, sys, torch
from types import SimpleNamespace
from nnunetv2.run import run_training
from nnunet_mambaformer.nnunet_compat import IS_NNUNET_2_9
from tests.training.helpers import Interrupted, allow_distributed_cpu, create_trainer, interrupt_at

rank, directory = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
with allow_distributed_cpu():
    trainers = [create_trainer(SimpleNamespace(dataset="901"), continue_training=resume) for resume in (0, 1, 1)]
try:
    with interrupt_at(1, 0):
        trainers[0].run_training()
except Interrupted:
    torch.distributed.barrier()

if IS_NNUNET_2_9:  # A signal to one rank stops both.
    run_training.maybe_load_checkpoint(trainers[1], True, False)
    signal.signal(signal.SIGUSR1, trainers[1].exit_training)
    if rank == 1:
        signal.raise_signal(signal.SIGUSR1)
    try:
        trainers[1].run_training()
    except SystemExit as exit:
        assert exit.code == 0, exit.code
    torch.distributed.barrier()

trainer = trainers[2]
run_training.maybe_load_checkpoint(trainer, True, False)
assert (trainer.current_epoch, len(trainer.epoch_outputs), trainer.batch_size) == (1, int(IS_NNUNET_2_9), 1)
trainer.oversample_foreground_percent = 0
batch = next(trainer.get_dataloaders()[0])["data"]
trainer.run_training()
trainer.perform_actual_validation()
torch.save((trainer.network.state_dict(), batch, trainer.checkpoint_manager.is_enabled), f"{directory}/{rank}.pth")
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_train_resume_and_validate_a_numbered_fold(workspace, tmp_path, request):
    workspace.write_configuration(batch_dice=True)
    cases = sorted(path.name.removesuffix(".nii.gz") for path in workspace.raw.glob("labelsTr/*"))
    (workspace.preprocessed / "splits_final.json").write_text(json.dumps([{"train": cases[:2], "val": cases[2:]}]))
    variables = {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    options = {"env": os.environ | variables, "cwd": request.config.rootpath}
    processes = [subprocess.Popen([sys.executable, "-c", RANK_SCRIPT, rank, tmp_path], **options) for rank in "01"]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    weights, batches, is_writer = zip(*(torch.load(tmp_path / f"{rank}.pth") for rank in "01"), strict=True)
    checkpoint = read_checkpoint(workspace.get_model_directory())
    torch.testing.assert_close(weights, [checkpoint["network_weights"]] * 2, atol=0, rtol=0)
    assert not torch.equal(*batches)
    assert is_writer == (True, False)
    assert (checkpoint["trainer_name"], read_log(workspace.get_model_directory()).count("Training done")) == (
        TRAINER,
        1,
    )
    summary = read_json(workspace.get_model_directory() / "fold_0" / "validation" / "summary.json")
    assert [os.path.basename(case["prediction_file"]) for case in summary["metric_per_case"]] == [
        f"{case}.nii.gz" for case in cases[2:]
    ]
