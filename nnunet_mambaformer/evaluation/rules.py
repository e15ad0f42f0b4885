"""The challenge's four sets of scoring rules. `--help` imports this module, so it must have no slow imports."""

from dataclasses import dataclass

VOXEL_METRICS = ("dice", "sensitivity", "specificity", "hd95")
LESION_METRICS = ("lesion_dice", "lesion_hd95", "lesion_tp", "lesion_fp", "lesion_fn")
METRIC_TITLES = {
    "dice": "Dice",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "hd95": "HD95 (mm)",
    "lesion_dice": "Lesion-wise Dice",
    "lesion_hd95": "Lesion-wise HD95 (mm)",
    "lesion_tp": "True-positive lesions per case",
    "lesion_fp": "False-positive lesions per case",
    "lesion_fn": "False-negative lesions per case",
}


@dataclass(frozen=True)
class Rules:
    """The parameters of one set of scoring rules.

    Attributes:
        penalty_mm: The HD95 when exactly one mask is empty.
        lesion_wise: Whether these are 2023 rules, which score each lesion and weight surfaces by area.
        dilation_count: The number of dilations that merge nearby components of the reference into one lesion.
            Without `lesion_wise`, only the threshold search uses lesions.
        small_lesion_mm3: Lesions up to this volume are not scored.
    """

    name: str
    penalty_mm: float
    lesion_wise: bool = False
    dilation_count: int = 0
    small_lesion_mm3: float = 0

    @property
    def metrics(self) -> tuple[str, ...]:
        return VOXEL_METRICS + LESION_METRICS if self.lesion_wise else VOXEL_METRICS

    @property
    def compared_metrics(self) -> tuple[str, ...]:
        """The overlap and distance metrics by which models are compared. The first is the primary metric."""
        return ("lesion_dice", "lesion_hd95", "dice", "hd95") if self.lesion_wise else ("dice", "hd95")


RULES = {
    rules.name: rules
    for rules in (
        Rules("2020", 373.12866, dilation_count=3),
        Rules("2023", 374.0, lesion_wise=True, dilation_count=3, small_lesion_mm3=50),
        Rules("2023-men", 374.0, lesion_wise=True, dilation_count=1, small_lesion_mm3=50),
        Rules("2023-met", 374.0, lesion_wise=True, dilation_count=1, small_lesion_mm3=2),
    )
}
