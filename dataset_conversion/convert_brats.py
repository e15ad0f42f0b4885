"""Run `mambaformer convert`: python dataset_conversion/convert_brats.py SOURCE -d ID."""

import sys

from nnunet_mambaformer.cli import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]], prog_name="mambaformer")
