"""The step's GPU paths without a GPU: Inductor, fake CUDA tensors, and the fallback to eager execution."""

import copy
import itertools
import os
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode

from nnunet_mambaformer import MambaFormer3D, NetworkSettings
from nnunet_mambaformer.ops import BACKEND_VARIABLE, dispatch
from nnunet_mambaformer.training.step import StepRunner

SETTINGS = NetworkSettings(widths=(8, 8, 8, 8), depths=(1, 1, 1, 1), decoder_depth=1, stem_width=4, state_size=4)
STRIDES = ((2, 2, 2), (1, 1, 1), (1, 1, 1), (1, 1, 1))  # All seven blocks have one shape.
LABELS = LabelManager({"background": 0, "a": [1, 2, 3], "b": [2, 3], "c": 3}, [1, 2, 3])


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    counters.clear()


def build_network(block=None):
    torch.manual_seed(0)
    return MambaFormer3D(4, 3, SETTINGS, STRIDES, deep_supervision=True, block=block)


def create_runner(network, *, compiled, dtype=None, distributed=False, batch_dice=False):
    """Return a runner with nnU-Net's loss, and the list that receives its log."""
    dice_options = {"batch_dice": batch_dice, "do_bg": True, "smooth": 1e-5, "ddp": distributed}
    loss, messages = DeepSupervisionWrapper(DC_and_BCE_loss({}, dice_options), (4 / 7, 2 / 7, 1 / 7)), []
    options = {"dtype": dtype, "compiled": compiled, "distributed": distributed, "log": messages.append}
    return StepRunner(network, loss, network.output_strides, **options), messages


def create_batch(seed, batch_size=2):
    data = torch.randn(batch_size, 4, 6, 8, 10, generator=torch.Generator().manual_seed(seed))
    return {"data": data, "target": data[:, :3] > 0}


def run_steps(runner, batches):
    """Return the training losses, the last batch's validation metrics, and the final weights."""
    optimizer, scaler = torch.optim.SGD(runner.parameters, 0.1), torch.GradScaler("cpu", enabled=False)
    torch.manual_seed(1)
    losses = [runner.train(batch, optimizer, scaler, 1.0) for batch in batches]
    return losses, runner.validate(batches[-1], LABELS), runner.network.state_dict()


def build_stateful_block(width):
    return nn.Sequential(nn.BatchNorm3d(width), nn.Dropout(0.5))


@contextmanager
def inject_failure(stage):
    """Compile without Inductor, and fail in the forward compiler, the backward compiler or the graph capture."""

    def create_compiler(name):
        def compile_graph(graph, example_inputs):
            if name == stage:
                raise RuntimeError(f"injected in {stage}\nsecond line")
            call_indices = itertools.count()

            def run_graph(*inputs):
                if stage == "capture" and name == "backward" and next(call_indices) == 7:  # The second pass.
                    raise RuntimeError("injected in capture")
                return graph(*inputs)

            return make_boxed_func(run_graph)

        return compile_graph

    backend = aot_autograd(fw_compiler=create_compiler("forward"), bw_compiler=create_compiler("backward"))
    compile_function = torch.compile
    with mock.patch("torch.compile", lambda function, **_: compile_function(function, backend=backend, dynamic=False)):
        yield


def test_inductor_compiles_one_block_and_the_loss_and_matches_eager_execution(monkeypatch):
    batches = [create_batch(seed) for seed in range(2)]
    expected = run_steps(create_runner(build_network(), compiled=False)[0], batches)
    monkeypatch.setattr(dispatch, "MEASURED_DEVICE_TYPES", ("cpu",))  # The operators that a GPU traces.
    monkeypatch.setenv(BACKEND_VARIABLE, "torch")
    runner, messages = create_runner(build_network(), compiled=True)
    actual = run_steps(runner, batches)
    assert messages == [] and runner.compiled
    assert counters["stats"]["unique_graphs"] == 3 and not counters["graph_break"]  # The block in both modes.
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert not any("forward" in vars(module) for module in runner.network.modules())


@pytest.mark.parametrize("stage", ["forward", "backward", "capture"])
def test_a_failure_gives_the_eager_result_and_one_log_line(stage):
    batches = [create_batch(seed) for seed in range(3)]
    expected = run_steps(create_runner(build_network(build_stateful_block), compiled=False)[0], batches)
    with inject_failure(stage):
        runner, messages = create_runner(build_network(build_stateful_block), compiled=True)
        actual = run_steps(runner, batches)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert len(messages) == 1 and "\n" not in messages[0] and "continuing eagerly" in messages[0]
    assert not runner.compiled


def run_rank(rank, directory):
    """Train with a failure on rank 1 only, and compare with one process that has both ranks' samples."""
    batches = [create_batch(seed) for seed in range(2)]
    network = build_network(nn.PReLU)
    cases = [(False, "backward"), (False, "capture"), (True, "forward"), (True, "capture")]
    expected = {
        batch_dice: run_steps(create_runner(copy.deepcopy(network), compiled=False, batch_dice=batch_dice)[0], batches)
        for batch_dice in (False, True)
    }
    torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    for batch_dice, stage in cases:
        torch.compiler.reset()
        with inject_failure(stage if rank else None):
            runner, messages = create_runner(
                copy.deepcopy(network), compiled=True, distributed=True, batch_dice=batch_dice
            )
            shares = [{key: value[rank : rank + 1] for key, value in batch.items()} for batch in batches]
            torch.testing.assert_close(run_steps(runner, shares)[2], expected[batch_dice][2], atol=1e-5, rtol=1e-4)
        assert len(messages) == rank
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_one_of_two_ranks_can_fall_back_alone(tmp_path, request):
    script = f"import sys; from {__name__} import run_rank; run_rank(int(sys.argv[1]), sys.argv[2])"
    options = {"env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, "cwd": request.config.rootpath}
    processes = [subprocess.Popen([sys.executable, "-c", script, rank, tmp_path], **options) for rank in "01"]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_step_and_validation_run_on_fake_cuda_tensors(monkeypatch, dtype):
    # `torch.autocast` disables itself without a GPU.
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    with FakeTensorMode(), torch.device("cuda"):
        network = MambaFormer3D(4, 3, NetworkSettings(depths=(1, 1, 1, 1), decoder_depth=1), deep_supervision=True)
        batch = {"data": torch.empty(2, 4, 128, 160, 112), "target": torch.empty(2, 3, 128, 160, 112, dtype=torch.bool)}
        runner, _ = create_runner(network, compiled=False, dtype=dtype)
        dtypes = []
        network.decoder.stages[0].register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
        metrics = runner.validate(batch, LABELS)

        def allocate_gradients(loss):  # The autograd engine needs a CUDA driver, even for fake tensors.
            assert loss.requires_grad
            for parameter in runner.parameters:
                parameter.grad = torch.empty_like(parameter)

        monkeypatch.setattr(torch.Tensor, "backward", allocate_gradients)
        loss = runner.train(batch, torch.optim.SGD(runner.parameters, 0.1), torch.GradScaler(enabled=False), 1.0)
    assert dtypes == [dtype, dtype]
    assert loss.is_cuda and loss.dtype == torch.float32 and metrics["tp_hard"].shape == (3,)
