"""The two model steps of a coding agent, and its one tool."""

from typing import Any, Literal

import dspy

import kit
from programs.workspace import Edit, Refused, Workspace

NO_PROBLEM = "none"
NEEDS_REVIEW = "needs review"


class ChooseFile(dspy.Signature):
    """Choose the file that defines the code to change."""

    task: str = dspy.InputField()
    matches: list[str] = dspy.InputField()
    choices: list[str] = dspy.InputField()
    path: str = dspy.OutputField()


class ProposeEdit(dspy.Signature):
    """Fix the code. Copy the wrong line as old, and write the right line as new."""

    code: str = dspy.InputField()
    task: str = dspy.InputField()
    problem: str = dspy.InputField(desc="Why the last edit was refused.")
    old: str = dspy.OutputField()
    new: str = dspy.OutputField()


class FileChooser(dspy.Module):
    def __init__(self) -> None:
        super().__init__()
        self.choose = dspy.Predict(ChooseFile)

    def forward(self, task: str, matches: dict[str, str]) -> dspy.Prediction:
        one_of: Any = Literal
        paths = sorted(set(matches.values()))
        signature = self.choose.signature.with_updated_fields("path", type_=one_of[tuple(paths)])
        return self.choose(task=task, matches=list(matches), choices=paths, signature=signature)


def editor() -> dspy.Predict:
    """It starts with a demo, which shows a small model what an edit is."""
    predictor = dspy.Predict(ProposeEdit)
    predictor.demos = [
        dspy.Example(
            code="def shout(word):\n    return word.upper()\n\n\ndef half(x):\n    return x / 4\n",
            task="Fix half(x). It should return x divided by 2.",
            problem=NO_PROBLEM,
            old="return x / 4",
            new="return x / 2",
        )
    ]
    return predictor


@kit.tool(approve=True, stand_in=lambda workspace, path, sha256, old, new: {"status": NEEDS_REVIEW})
def apply_edit(workspace: str, path: str, sha256: str, old: str, new: str) -> dict[str, Any]:
    """Make the edit. Every check runs again, since the file may have changed and a person may have changed the edit."""
    edit = Edit(path=path, sha256=sha256, old=old, new=new)
    try:
        return {"diff": Workspace(workspace).apply(edit), "edit": edit, "status": "applied"}
    except Refused as reason:
        return {"problem": str(reason), "status": reason.status or "refused"}
