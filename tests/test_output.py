"""The rules of --out, and opening what was written."""

import json

import pytest
from tiny import contents

from ttn_fast import InputError
from ttn_fast.storage.artefact import Artefact
from ttn_fast.storage.output import Plan, open_output


def write(out, name="data", setting=1, overwrite=False, fails=False):
    with open_output(out, "corpus", overwrite, reads=[]) as output:
        plan = Plan({"setting": setting}, {})
        if finished := output.up_to_date(plan):
            return finished
        (output.staging / name).write_text("content")
        if fails:
            raise KeyboardInterrupt
        return output.publish(plan, {})


def test_overwrite_deletes_only_what_the_manifest_lists(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(InputError, match=r"not empty.*--overwrite"):
        write(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]
    write(tmp_path, "old", overwrite=True)
    write(tmp_path, "new", setting=2, overwrite=True)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"thesis.txt", "new", "manifest.json"}


def test_a_failed_overwrite_keeps_the_old_result(tmp_path):
    write(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, setting=2, overwrite=True, fails=True)
    assert contents(tmp_path) == before


def test_what_a_killed_run_left_is_cleared(tmp_path):
    (tmp_path / ".ttn-output").write_text("corpus")
    (tmp_path / ".ttn-partial").mkdir()
    (tmp_path / ".ttn-partial/half").touch()
    assert list(write(tmp_path).files) == ["data"]


def test_a_second_run_is_refused(tmp_path):
    with open_output(tmp_path, "corpus", False, reads=[]), pytest.raises(InputError, match="Another run"):
        write(tmp_path)


def test_a_cut_off_file_is_named_and_overwrite_mends_it(tmp_path):
    write(tmp_path)
    (tmp_path / "data").write_text("cont")
    with pytest.raises(InputError, match="data is cut off"):
        Artefact.open(tmp_path, "corpus")
    write(tmp_path, overwrite=True)
    assert (tmp_path / "data").read_text() == "content"


@pytest.mark.parametrize(
    ("edit", "message"), [({"format": 3}, "Upgrade"), ({"settings": {}}, "edited"), ({"format": "x"}, "edited")]
)
def test_a_changed_manifest(tmp_path, edit, message):
    write(tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | edit))
    with pytest.raises(InputError, match=message):
        Artefact.open(tmp_path, "corpus")


def test_overwrite_mends_damage_of_the_same_size(tmp_path):
    write(tmp_path)
    (tmp_path / "data").write_text("CONTENT")
    write(tmp_path, overwrite=True)
    assert (tmp_path / "data").read_text() == "content"
