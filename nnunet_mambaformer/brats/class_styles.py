"""The name and colour under which each label value is displayed."""

from collections.abc import Mapping, Sequence

from nnunet_mambaformer.brats.editions import Numbering
from nnunet_mambaformer.imaging.overlay import PALETTE, Colour

ClassStyles = dict[int, tuple[str, Colour]]

_BRATS_STYLES = {
    "NCR": ("Necrotic core", PALETTE[0]),
    "ED": ("Oedema", PALETTE[1]),
    "ET": ("Enhancing tumour", PALETTE[2]),
    "cavity": ("Resection cavity", PALETTE[3]),
    "cyst": ("Cyst", PALETTE[4]),
}


def get_brats_styles(numbering: Numbering) -> ClassStyles:
    """Return the style of each value. A class has the same colour under every numbering."""
    return {value: _BRATS_STYLES[name] for value, name in numbering.classes.items()}


def create_generic_styles(regions: Mapping[str, Sequence[int]], colours: Mapping[str, Colour]) -> ClassStyles:
    """Name each value after the smallest region that contains it. `colours` overrides the palette by name."""
    styles = {}
    for index, value in enumerate(sorted({value for values in regions.values() for value in values})):
        name = min((name for name in regions if value in regions[name]), key=lambda name: len(regions[name]))
        styles[value] = (name, colours.get(name, PALETTE[index % len(PALETTE)]))
    return styles
