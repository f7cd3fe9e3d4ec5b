import pytest

import kit
from kit.runtime.skills import Skills

CLEAN = "---\nname: refunds\ndescription: Refund an order at the café.\n---\n# Refunds\nAsk for the order number.\n"


def skills_of(root, content=CLEAN, file="SKILL.md"):
    (root / "refunds").mkdir(exist_ok=True)
    (root / "refunds" / file).write_bytes(content.encode() if isinstance(content, str) else content)
    return Skills(root)


def test_only_the_name_and_description_show_until_a_skill_is_loaded(tmp_path):
    skills = skills_of(tmp_path)
    (tmp_path / "refunds" / "limits.txt").write_text("Up to 50.")
    assert "- refunds: Refund an order at the café." in skills.tool.description
    assert "order number" not in skills.tool.description
    assert skills.tool("Refunds") == "# Refunds\nAsk for the order number.\n\nFiles of this skill: limits.txt"
    assert skills.tool("refunds", "limits.txt") == "Up to 50."
    assert "The skills are:\n- refunds" in skills.tool("returns")["message"]


def test_paths_cannot_leave_the_folder(tmp_path):
    skills = skills_of(tmp_path)
    (tmp_path / "private.txt").write_text("private")
    (tmp_path / "refunds" / ".env").write_text("private")
    (tmp_path / "refunds" / "link.txt").symlink_to(tmp_path / "private.txt")
    (tmp_path / "refunds" / "up").symlink_to(tmp_path)
    for file in ("../private.txt", str(tmp_path / "private.txt"), "link.txt", "up/private.txt", ".env", "a\0", "."):
        assert "has no file" in skills.tool("refunds", file)["message"]
    assert "Files of" not in skills.tool("refunds")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(": ", ":\xa0"),
        "\n\n" + CLEAN.replace("---", "---  "),
        CLEAN.replace("name: refunds\n", ""),
        CLEAN.replace("name: ", "Name:").replace("description:", "Description :"),
        CLEAN.replace("description: Refund an", "description: >\n  Refund\n  an"),
        CLEAN.replace("an order", "an\n  order"),
        CLEAN.replace("an order", "an\n\n  order"),
        CLEAN.replace("name: refunds", "name: refunds  # a comment").replace("café.", "café. # another"),
        CLEAN.replace("name: refunds", "name: &own !!str refunds\nalso: *own"),
        CLEAN.replace("description: ", "description:\n  # a comment\n  "),
        CLEAN.replace("name: refunds", 'name: "refunds"\nmetadata:\n  version: 1'),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    skills = skills_of(tmp_path, content, "skill.md")
    assert skills.catalogue == "- refunds: Refund an order at the café."
    assert skills.tool("refunds") == "# Refunds\nAsk for the order number."


def test_a_description_that_is_no_yaml_is_read_as_it_is_written(tmp_path):
    assert (
        skills_of(tmp_path, "---\ndescription: Use when: order #3\n---\n").catalogue == "- refunds: Use when: order #3"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# Refunds", "header between two"),
        ("---\nname: refunds\n---\n", "needs a `description:`"),
        ("---\ntags: [a\n---\n", "not valid YAML"),
        ("---\njust words\n---\n", "key: value"),
        (CLEAN + "x" * 1_000_000, "is over"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(kit.KitError, match=message) as raised:
        skills_of(tmp_path, content)
    assert "refunds/SKILL.md" in str(raised.value)


def test_no_skills_or_two_of_one_name(tmp_path):
    with pytest.raises(kit.KitError, match="holds no skills"):
        Skills(tmp_path)
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy" / "SKILL.md").write_text(CLEAN)
    with pytest.raises(kit.KitError, match="both hold a skill named refunds"):
        skills_of(tmp_path)
