import hashlib
import os
import subprocess
import sys

import pytest

from nnunet_mambaformer.errors import InputError
from nnunet_mambaformer.utils import filesystem


def read_tree(root):
    return {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*") if path.is_file()}


def test_a_failed_write_keeps_the_old_file_and_leaves_no_partial_file(tmp_path):
    (tmp_path / "scores.csv").write_text("old")
    with pytest.raises(OSError, match="full"), filesystem.atomic_path(tmp_path / "scores.csv") as partial_path:
        partial_path.write_text("half")
        raise OSError("full")
    assert read_tree(tmp_path) == {"scores.csv": "old"}


def test_partial_files_of_a_killed_process_are_removed(tmp_path):
    script = """
import os, pathlib, sys
from nnunet_mambaformer.utils.filesystem import atomic_path, create_staging_directory
root = pathlib.Path(sys.argv[1])
with atomic_path(root / "m[1].bin") as a, atomic_path(root / "x-m[1].bin") as b, create_staging_directory(root) as c:
    for path in (a, b, c / "file"):
        path.write_text(path.name[-10:])
    os._exit(1)
"""
    (tmp_path / "m[1].bin").write_text("old")
    subprocess.run([sys.executable, "-c", script, tmp_path], check=False)
    filesystem.remove_partial_files(tmp_path, target_name="m[1].bin")
    assert sorted(read_tree(tmp_path).values()) == ["file", "old", "x-m[1].bin"]
    filesystem.remove_partial_files(tmp_path)
    assert os.listdir(tmp_path) == ["m[1].bin"]


def test_a_directory_lock_is_exclusive_until_released(tmp_path):
    with (
        filesystem.lock_directory(tmp_path / "new", "first"),
        pytest.raises(InputError, match="second"),
        filesystem.lock_directory(tmp_path / "new", "second"),
    ):
        pass
    with filesystem.lock_directory(tmp_path / "new", "third"):
        assert (tmp_path / "new").is_dir()


def test_archiving_keeps_relative_paths_and_never_overwrites(tmp_path):
    (tmp_path / "fold").mkdir()
    (tmp_path / "plans").write_text("plans")
    paths, archives = [tmp_path / "fold/weights", tmp_path / "absent"], []
    for content in ("first", "second"):
        paths[0].write_text(content)
        archives.append(filesystem.archive_paths(paths, tmp_path, tmp_path / "old", copied_paths=[tmp_path / "plans"]))
    assert list(map(read_tree, archives)) == [{"fold/weights": text, "plans": "plans"} for text in ("first", "second")]
    assert filesystem.archive_paths(paths, tmp_path, tmp_path / "old") is None


def test_only_recorded_files_are_replaceable(tmp_path):
    path, checksums = tmp_path / "cases.csv", [hashlib.sha256(b"own").hexdigest(), None]
    filesystem.check_replaceable(path, [], "evaluate")
    path.write_text("own")
    filesystem.check_replaceable(path, checksums, "evaluate")
    path.write_text("edited")
    (tmp_path / "link").symlink_to(tmp_path / "absent")
    for foreign_path in (path, tmp_path, tmp_path / "link"):
        with pytest.raises(InputError, match="not written by `evaluate`"):
            filesystem.check_replaceable(foreign_path, checksums, "evaluate")


def test_an_input_is_recognised_through_a_link(tmp_path):
    (tmp_path / "input").touch()
    (tmp_path / "link").symlink_to(tmp_path / "input")
    filesystem.check_not_input(tmp_path / "new", [tmp_path / "input"])
    with pytest.raises(InputError, match="is an input"):
        filesystem.check_not_input(tmp_path / "link", [tmp_path / "absent", tmp_path / "input"])


def test_json_may_have_a_byte_order_mark_and_invalid_json_is_an_input_error(tmp_path):
    path = tmp_path / "file.json"
    assert filesystem.read_json_or_none(path) is None
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text('{"é": 1}', encoding)
        assert filesystem.read_json(path) == {"é": 1}
    path.write_text("{")
    assert filesystem.read_json_or_none(path) is None
    with pytest.raises(InputError, match=r"file\.json is not valid JSON"):
        filesystem.read_json(path)
