import pytest

from fairseq_ext.files import InputError
from fairseq_ext.tools.files.atomic import atomic_file, atomic_folder


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_file(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
    with atomic_file(path) as draft:
        draft.write_text("new")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("new", [path])


def test_a_folder_with_contents_is_not_replaced(tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    with atomic_folder(folder) as draft:
        (draft / "first").touch()
    with pytest.raises(InputError, match="is not empty"), atomic_folder(folder):
        pass
    assert sorted(tmp_path.rglob("*")) == [folder, folder / "first"]
