"""How far each stage shrinks each axis."""

from collections.abc import Sequence

Stride = tuple[int, int, int]
Strides = tuple[Stride, ...]

# The patch embedding's, then those of the three downsampling blocks.
PAPER_STRIDES: Strides = ((4, 4, 4), (2, 2, 2), (2, 2, 2), (2, 2, 2))


def strides_for_spacing(spacing: Sequence[float]) -> Strides:
    """The paper's strides, except that an axis twice as coarse as the finest waits until the others catch up.

    The patch size plays no part, so that weights carry over between near-isotropic datasets.
    """
    total = [1, 1, 1]
    strides = []
    for halvings in (2, 1, 1, 1):
        before = total
        for _ in range(halvings):
            sizes = [size * factor for size, factor in zip(spacing, total, strict=True)]
            total = [factor * (2 if size < 2 * min(sizes) else 1) for size, factor in zip(sizes, total, strict=True)]
        strides.append((total[0] // before[0], total[1] // before[1], total[2] // before[2]))
    return tuple(strides)
