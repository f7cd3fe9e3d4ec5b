from pathlib import Path

from kit.files import write_atomically


def test_rewriting_a_private_file_through_a_link_keeps_both():
    file, link = Path("rows.csv"), Path("link.csv")
    file.touch(mode=0o600)
    link.symlink_to(file)
    write_atomically(link, "new")
    assert (file.read_text(), file.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o600, True)
