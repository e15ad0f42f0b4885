"""The start-up hook that adds the trainers to nnU-Net's search path. Every interpreter runs it: import only os."""

import os

SEARCH_PATH_VARIABLE = "nnUNet_extTrainer"
TRAINER_DIRECTORY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "trainers")


def get_search_path() -> list[str]:
    """Return the directories in which nnU-Net searches for external trainers."""
    return [directory for directory in os.environ.get(SEARCH_PATH_VARIABLE, "").split(os.pathsep) if directory]


def register() -> None:
    """Append TRAINER_DIRECTORY to the search path, unless it is already there. The user's directories come first."""
    if TRAINER_DIRECTORY not in (directories := get_search_path()):
        os.environ[SEARCH_PATH_VARIABLE] = os.pathsep.join([*directories, TRAINER_DIRECTORY])
