"""Run a tiny study in the test process, and inspect its files."""

import csv
import hashlib
import json
import os
from contextlib import contextmanager
from pkgutil import resolve_name
from unittest import mock

from nnunet_mambaformer.execution.worker import Worker
from nnunet_mambaformer.study.options import Experiment
from nnunet_mambaformer.study.run import run
from tests.fixtures import TINY_SETTINGS

NETWORK = {key: TINY_SETTINGS[key] for key in ("widths", "depths", "decoder_depth", "stem_width", "state_size")}
OPTIONS = {"folds": [0, 1], "epochs": 2, "steps": 2, "patch": 16, "settings": NETWORK, "device": "cpu"}
FLAGS = ["--epochs", "2", "--steps", "2", "--patch", "16", "--device", "cpu"]
FLAGS += [f"--set={key}={value}" for key, value in NETWORK.items()]
CASES = [f"BraTS19_DRAWN_{number:03d}_1" for number in range(1, 6)]
DEFAULT_EXPERIMENT = Experiment("nnUNetTrainerMambaFormer3D", "main")


@contextmanager
def run_tasks_in_process():
    """Run workers' tasks in this process, which has already imported torch. Yields the names of the tasks run."""
    task_names = []

    def run_task(self, task, progress):
        task_names.append(task.name)
        return resolve_name(task.function)(progress, **json.loads(json.dumps(task.arguments)))

    with mock.patch.object(Worker, "run_task", run_task), mock.patch.dict(os.environ):
        yield task_names


def run_study_in_process(source, study_path, **options):
    """Run a tiny study, and return the names of its tasks after the environment check."""
    with run_tasks_in_process() as task_names:
        run(source, study_path, **OPTIONS | options)
    return task_names[1:]


def hash_files(directory):
    """Hash every file except locks and the checksum cache."""
    return {
        path.relative_to(directory): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in directory.rglob("*")
        if path.is_file() and path.suffix != ".lock" and path.name not in (".lock", "checksums.json")
    }


def read_csv(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_scored_cases(report_directory):
    """Return the cases in a report, by model."""
    cases = {}
    for row in read_csv(report_directory / "cases.csv"):
        if "+ postprocessing" not in row["predictions"]:
            cases.setdefault(row["predictions"], set()).add(row["case"])
    return cases


def read_report(report_directory):
    return (report_directory / "report.html").read_text(encoding="utf-8")


def read_validation_cases(study_path, *folds):
    splits = json.loads((study_path / "splits_final.json").read_text())
    return {case for fold in folds for case in splits[fold]["val"]}


def write_splits(directory, splits):
    (directory / "splits.json").write_text(json.dumps(splits))
    return directory / "splits.json"


def install_trainer(directory, monkeypatch, name, source_code):
    """Make nnU-Net find the trainer class that `source_code` defines."""
    (directory / "trainers").mkdir()
    (directory / "trainers" / f"{name}.py").write_text(source_code)
    monkeypatch.setenv("nnUNet_extTrainer", str(directory / "trainers"))
