"""Progressive patch size (Fischer et al., arXiv:2510.23241), in a few stages, since a GPU compiles each size."""

from collections.abc import Sequence
from dataclasses import dataclass

Size = tuple[int, ...]


@dataclass(frozen=True)
class PatchSchedule:
    """Divides `step_count` steps equally among `sizes`, the last of which is the planned patch size."""

    sizes: Sequence[Size]
    step_count: int

    def get_size(self, step: int) -> Size:
        """Return the patch size of the 0-based `step`, counted over all epochs."""
        # Step 0 has the planned size, so that a lack of memory shows at once, not in the last stage.
        if step == 0 or step >= self.step_count - 1:
            return self.sizes[-1]
        return self.sizes[step * len(self.sizes) // self.step_count]


def scale_patch_size(patch_size: Sequence[int], scale: float, multiples: Sequence[int]) -> Size:
    """Scale each axis, and round it to at least twice its entry of `multiples`, and at most its planned length."""
    return tuple(
        int(length if scale == 1 else min(max(round(scale * length / multiple), 2) * multiple, length))
        for length, multiple in zip(patch_size, multiples, strict=True)
    )
