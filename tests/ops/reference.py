"""What every backend must compute, as plain loops to run in float64, and the comparison with them."""

import torch
import torch.nn.functional as F

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def run_scan_loop(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
    steps = delta if delta_bias is None else delta + delta_bias
    if delta_softplus:
        steps = torch.logaddexp(steps, torch.zeros_like(steps))
    h, outputs = 0, []
    for u_t, step, B_t, C_t in zip(*(x.unbind(1) for x in (u[..., None], steps[..., None], B, C)), strict=True):
        h = torch.exp(step * A) * h + step * u_t * B_t[:, None]
        outputs.append((h * C_t[:, None]).sum(-1))
    y = torch.stack(outputs, 1)
    y = y if D is None else y + D * u
    return y if z is None else y * F.silu(z)


def run_reference_conv(x, weight, bias=None):
    channels, width = weight.shape
    return F.silu(F.conv1d(F.pad(x.mT, (width - 1, 0)), weight[:, None], bias, groups=channels)).mT


def create_scan_inputs(length, channels=5, state=4, batch=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = dict.fromkeys(("u", "delta", "z"), (batch, length, channels))
    shapes |= dict.fromkeys("BC", (batch, length, state))
    shapes |= {"A": (channels, state), "D": (channels,), "delta_bias": (channels,)}
    arguments = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    # Channels range from remembering a few tokens to remembering hundreds.
    return arguments | {"A": -arguments["A"].exp(), "delta_bias": torch.linspace(-6, 0, channels)}


def create_conv_inputs(length, channels=8, width=4, batch=2):
    generator = torch.Generator().manual_seed(0)
    shapes = {"x": (batch, length, channels), "weight": (channels, width), "bias": (channels,)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def as_slice(x):
    """The same values as part of a wider tensor, from an odd offset. Reading beside them gives NaN."""
    return F.pad(x, (3, 2), value=torch.nan)[..., 3:-2]


def as_scattered(x):
    """The same values with the axes stored in reverse, and no unit stride."""
    reverse = tuple(reversed(range(x.ndim)))
    return torch.stack([x.permute(reverse), torch.full_like(x, torch.nan).permute(reverse)], -1)[..., 0].permute(
        reverse
    )


def compute_results(function, arguments, device="cpu", layout=lambda x: x, **options):
    """The output and each argument's gradient, by name."""
    leaves = {name: layout(x.to(device)).detach().requires_grad_() for name, x in arguments.items()}
    out = function(**leaves, **options)
    # Eighths are exact in every float type.
    grad = torch.randint(-8, 9, out.shape, generator=torch.Generator().manual_seed(1)) / 8
    gradients = torch.autograd.grad(out, list(leaves.values()), layout(grad.to(out)), materialize_grads=True)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_agrees(operator, reference, arguments, backend, layout=lambda x: x, **options):
    """Compare values and gradients, relative to each one's largest, at the precision of the coarsest argument."""
    actual = compute_results(operator, arguments, backend.device, layout, backend=backend.name, **options)
    expected = compute_results(reference, {name: x.double() for name, x in arguments.items()}, **options)
    tolerance = max(TOLERANCES[x.dtype] for x in arguments.values())
    assert actual["out"].is_contiguous()
    assert actual["out"].dtype == arguments.get("u", arguments.get("x")).dtype
    for name, value in expected.items():
        atol = tolerance * float(value.abs().max()) + 1e-30
        torch.testing.assert_close(actual[name].cpu().double(), value, rtol=0, atol=atol, msg=f"{name}: {{}}".format)
