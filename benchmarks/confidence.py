"""Spearman's correlation between `segment`'s confidence score and the mean Dice of the regions.

\b
python benchmarks/confidence.py model.safetensors BraTS2019_Unseen
python benchmarks/confidence.py model.safetensors BraTS2019 --case BraTS19_2013_20_1,BraTS19_2013_21_1,…

Each SOURCE is a directory of labelled cases. Choose cases that no fold of MODEL was trained on. The other rows are the
score's two factors and, as a baseline, the predicted volume of the first region.
"""

import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
from scipy import stats

from nnunet_mambaformer import Segmenter, evaluate, segment
from nnunet_mambaformer.cli.options import device_option, folds_option, split_values

PATH = click.Path(exists=True, path_type=Path)
MIN_CASE_COUNT = 3


def score_cases(segmenter: Segmenter, source: Path, names: list[str]) -> Iterator[tuple[str, float, dict[str, float]]]:
    """Yield each case's name, its mean Dice, and the scores that should predict it."""
    cases = [case for case in segmenter.find_cases(source).cases if case.labels and (not names or case.name in names)]
    if not cases:
        return
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "segmented")
        for case in cases:
            for message in segment(case.image_files, segmenter, output, name=case.name).failed.values():
                raise click.ClickException(message)
        evaluation = evaluate(source, output, Path(directory, "report"), common_cases=True)
        with (output / "volumes.csv").open(newline="", encoding="utf-8") as file:
            rows = {row["case"]: row for row in csv.DictReader(file)}
    for name, dice in zip(evaluation.inputs.cases, evaluation.rows[0].metrics["dice"].mean(axis=1), strict=True):
        row = rows[name]
        scores = {"confidence": float(row["confidence"])}
        if row["fold_agreement"]:
            agreement = float(row["fold_agreement"])
            scores |= {"probabilities": agreement and scores["confidence"] / agreement, "agreement": agreement}
        yield name, dice, scores | {"volume": float(row[f"{evaluation.regions[0]}_ml"])}


@click.command(help=__doc__)
@click.argument("model", type=PATH)
@click.argument("sources", metavar="SOURCE...", type=PATH, nargs=-1, required=True)
@click.option("--case", "names", multiple=True, callback=split_values, help="The cases to use.  [default: all]")
@folds_option
@device_option
def main(model: Path, sources: tuple[Path, ...], names: list[str], folds: list[str], device: str | None) -> None:
    segmenter = Segmenter(model, folds, device=device)
    results = [result for source in sources for result in score_cases(segmenter, source, names)]
    if len(results) < MIN_CASE_COUNT:
        raise click.UsageError(f"Found {len(results)} labelled cases; expected at least {MIN_CASE_COUNT}.")
    for name, dice, scores in sorted(results, key=lambda result: result[2]["confidence"]):
        print(f"{name:28} Dice {dice:.3f}", *(f"{key} {value:.3f}" for key, value in scores.items()), sep="  ")
    print(f"\n{len(results)} cases, fold {', '.join(segmenter.card.folds)}; one-sided permutation tests")
    for key in results[0][2]:
        values, dice_scores = [scores[key] for _, _, scores in results], [dice for _, dice, _ in results]
        method = stats.PermutationMethod(rng=0)
        test = stats.pearsonr(stats.rankdata(values), stats.rankdata(dice_scores), alternative="greater", method=method)
        print(f"{key:14} Spearman {test.statistic:+.2f}  p = {test.pvalue:.3f}")


if __name__ == "__main__":
    main()
