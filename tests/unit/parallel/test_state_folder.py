"""The folder of `Hooks.save`, on file systems that differ from the local one."""

from fsspec.implementations.local import LocalFileSystem

from fp8comm.parallel.saved_state import Folder


def test_removing_a_file_spares_the_others_where_rmdir_is_recursive(tmp_path, monkeypatch):
    """As it is on HDFS."""
    monkeypatch.setattr(LocalFileSystem, "rmdir", lambda files, path: files.rm(path, True))
    folder = Folder(tmp_path / "state")
    for name in ("first", "second"):
        folder.write(name, {"key": 1}, None)
    folder.remove("first")
    assert folder.names() == ["second"]
    folder.remove("second")
    assert not (tmp_path / "state").exists()
