"""An output appears whole or not at all, and nothing that diffpost did not write is destroyed."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from dicom_cases import phantom, write_series

from diffpost.errors import InputError, OutputError
from diffpost.io.files import make_writer, read
from diffpost.io.output_directory import (
    find_foreign_paths,
    remove_output_directory,
    stage_output_directory,
    write_record,
)


def write_output(out, text="first", **options):
    with stage_output_directory(out, **options) as directory:
        (directory / "mean").mkdir()
        (directory / "mean" / "a").write_text(text)
        (directory / "run.json").write_text(json.dumps({"diffpost": "0", "text": text}))


def snapshot_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_refused_on_entry(tmp_path, out, cause, **options):
    before = snapshot_files(tmp_path)
    with pytest.raises(OutputError, match=cause), stage_output_directory(out, **options):
        pytest.fail("the block was entered")
    assert snapshot_files(tmp_path) == before


def test_commit_leaves_only_the_output_directory(tmp_path):
    write_output(out := tmp_path / "new directory" / "résultat")
    assert list(out.parent.iterdir()) == [out]
    assert json.loads((out / "run.json").read_text())["text"] == "first"


def test_symlink_to_empty_directory_is_written_through(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_output(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real" / "mean" / "a").exists()


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError, InputError])
@pytest.mark.parametrize("earlier", [False, True])
def test_exception_rolls_back(tmp_path, error, earlier):
    if earlier:
        write_output(tmp_path / "out")
    before = snapshot_files(tmp_path)
    with pytest.raises(error), stage_output_directory(tmp_path / "out", overwrite=True) as directory:
        (directory / "half").touch()
        raise error
    assert snapshot_files(tmp_path) == before


def test_existing_output_requires_overwrite(tmp_path):
    write_output(out := tmp_path / "out")
    assert_refused_on_entry(tmp_path, out, "--overwrite")
    (out / "mean" / ".DS_Store").touch()
    write_output(out, "second", overwrite=True)
    assert (out / "mean" / "a").read_text() == "second"
    assert list(tmp_path.iterdir()) == [out]
    assert (out / "mean" / ".DS_Store").exists()


@pytest.mark.parametrize(
    "record",
    [None, b"{}", b'["diffpost"]', b"\xff{", b'"diffpost"', b'{"diffpost": {"psnr": 1}}', b'{"diffpost": "0.2.0"}'],
)
def test_foreign_directory_is_not_overwritten(tmp_path, record):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / ("run.json" if record else "thesis")).write_bytes(record or b"")
    assert_refused_on_entry(tmp_path, tmp_path / "out", "did not write it", overwrite=True)


@pytest.mark.parametrize("name", ["notes.txt", "mean/notes.txt"])
def test_added_file_blocks_overwrite(tmp_path, name):
    write_output(out := tmp_path / "out")
    (out / name).touch()
    assert_refused_on_entry(tmp_path, out, "added", overwrite=True)


def test_directory_created_during_staging_is_not_overwritten(tmp_path):
    with pytest.raises(OutputError, match="did not write it"), stage_output_directory(tmp_path / "out"):
        write_series(tmp_path / "out", phantom())
    assert len(read(tmp_path / "out")) == 3


@pytest.mark.parametrize("source", ["out", "out/mean", "out/mean/a", "link", "out/../out/mean"])
def test_protected_input_is_not_overwritten(tmp_path, source):
    write_output(tmp_path / "out")
    (tmp_path / "link").symlink_to(tmp_path / "out" / "mean")
    assert_refused_on_entry(tmp_path, tmp_path / "out", "the input", overwrite=True, protect=[tmp_path / source])


def test_invalid_output_paths_are_rejected(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert_refused_on_entry(tmp_path, tmp_path / "file", "not a directory", overwrite=True)
    assert_refused_on_entry(tmp_path, tmp_path / "file" / "out", "cannot be written")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert_refused_on_entry(tmp_path, ".", "working directory")


def test_lock_rejects_a_concurrent_run(tmp_path):
    with stage_output_directory(tmp_path / "out") as directory:
        (directory / "mine").touch()
        assert_refused_on_entry(tmp_path, tmp_path / "out", "another run")
    assert (tmp_path / "out" / "mine").exists()


def test_output_inside_input_directory_is_skipped(tmp_path):
    before = snapshot_files(write_series(tmp_path, phantom(1)))
    for _ in range(2):
        scan = read(tmp_path)
        with stage_output_directory(tmp_path / "out", overwrite=True, protect=[tmp_path]) as directory:
            output = make_writer(scan, directory, "mean", "mean")
            output.write(0, scan.slice(0).hu + 5)
            output.close()
    np.testing.assert_array_equal(read(tmp_path).hu, phantom(1))
    assert before.items() <= snapshot_files(tmp_path).items()


SCRIPT = """
import os, resource, signal, sys
from diffpost.io.files import make_writer, read
from diffpost.errors import OutputError
from diffpost.io.output_directory import stage_output_directory
scan = read(sys.argv[1])
if sys.argv[2] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
try:
    with stage_output_directory(os.path.join(sys.argv[1], "out")) as directory:
        make_writer(scan, directory, "mean", "mean").write(0, scan.slice(0).hu)
        signal.raise_signal(signal.SIGKILL)
except OutputError as error:
    print(error)
"""


def test_sigkill_leaves_only_hidden_files_that_the_next_run_removes(tmp_path):
    before = set(write_series(tmp_path, phantom()).iterdir())
    assert subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, "kill"]).returncode == -9
    assert all(path.name.startswith(".") for path in set(tmp_path.iterdir()) - before)
    assert len(read(tmp_path)) == 3
    (left,) = tmp_path.glob(".*/mean")
    with pytest.raises(InputError, match="did not finish"):
        read(left)
    write_output(tmp_path / "out")
    assert set(tmp_path.iterdir()) == before | {tmp_path / "out"}


def test_file_size_limit_rolls_back(tmp_path):
    before = snapshot_files(write_series(tmp_path, phantom()))
    result = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, "full"], capture_output=True, text=True)
    assert "cannot be written" in result.stdout
    assert snapshot_files(tmp_path) == before


def test_interrupt_between_renames_restores_the_backup(tmp_path, monkeypatch):
    write_output(tmp_path / "out")
    before, rename = snapshot_files(tmp_path), Path.rename

    def interrupted(path, target):
        if path.name.endswith("partial"):
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_output(tmp_path / "out", "second", overwrite=True)
    assert snapshot_files(tmp_path) == before


def write_nested_output(out):
    with stage_output_directory(out) as directory:
        for name in ("series-01", "series-02"):
            (directory / name / "mean").mkdir(parents=True)
            for file_name in ("mean/00001.dcm", "mean/00002.dcm", "report.html"):
                (directory / name / file_name).write_text("diffpost")
            write_record(directory / name, {})


@pytest.mark.parametrize("seed", range(30))
def test_random_foreign_entry_blocks_overwrite_and_removal(tmp_path, seed):
    write_nested_output(out := tmp_path / "out")
    rng = np.random.default_rng(seed)
    directories = [out, *sorted(path for path in out.rglob("*") if path.is_dir())]
    parent = directories[rng.integers(len(directories))]
    for path in sorted(parent.glob("*.dcm"))[: rng.integers(2)]:  # The file count stays the same
        path.unlink()
    foreign = parent / rng.choice(["notes.txt", ".hidden", "00003.dcm", "std.npy", "extra/run.json", "series-03/a"])
    foreign.parent.mkdir(exist_ok=True)
    [lambda: foreign.write_text('{"diffpost": "0", "files": []}'), foreign.mkdir, lambda: foreign.symlink_to(tmp_path)][
        seed % 3
    ]()
    for directory in {out, out / foreign.relative_to(out).parts[0] if parent != out else out}:
        assert_refused_on_entry(tmp_path, directory, "was added", overwrite=True)
        with pytest.raises(OutputError, match="was added"):
            remove_output_directory(directory)
    assert foreign.exists()


def test_nested_output_is_replaced_alone_and_then_with_its_parent(tmp_path):
    write_nested_output(out := tmp_path / "out")
    write_output(out / "series-01", overwrite=True)
    (out / "series-02" / "report.html").unlink()
    remove_output_directory(out)
    assert list(tmp_path.iterdir()) == []


def test_cohort_root_owns_series_that_were_committed_separately(tmp_path):
    write_output((out := tmp_path / "out") / "series-01")
    write_record(out, {"cohort": {}, "files": []})
    (out / ".series-02.diffpost-partial").mkdir()
    assert list(find_foreign_paths(out)) == []
    write_output(out / "mine")
    assert list(find_foreign_paths(out)) == [out / "mine"]


def test_legacy_dicom_output_owns_only_files_that_diffpost_wrote(tmp_path):
    scan, out = read(write_series(tmp_path / "in", phantom(2))), tmp_path / "out"
    writer = make_writer(scan, out, "mean", "mean")
    for index in range(2):
        writer.write(index, scan.pixels(index))
    (out / "run.json").write_text(json.dumps({"diffpost": "0.2.0", "entries": {"mean": 2}}))
    assert list(find_foreign_paths(out)) == []
    (tmp_path / "in" / "0001.dcm").copy(out / "mean" / "00002.dcm")
    assert_refused_on_entry(tmp_path, out, r"00002\.dcm: was added", overwrite=True)
