"""Two agents, each briefed with its own role and its partner's."""

import dspy


class Instruct(dspy.Signature):
    """You are {instructor}, and you instruct {solver}. Give the task's next step as one instruction.
    When every step has been given, say DONE."""

    task: str = dspy.InputField()
    chat: list[str] = dspy.InputField()
    instruction: str = dspy.OutputField()


class Carry(dspy.Signature):
    """You are {solver}, instructed by {instructor}. Carry out the instruction, and give none yourself."""

    chat: list[str] = dspy.InputField()
    instruction: str = dspy.InputField()
    solution: str = dspy.OutputField()


def cast(instructor: str, solver: str) -> tuple[dspy.Predict, dspy.Predict]:
    """The two agents, for roles such as "a shopkeeper" and "a bookkeeper"."""
    first, second = (
        dspy.Predict(role.with_instructions(role.instructions.format(instructor=instructor, solver=solver)))
        for role in (Instruct, Carry)
    )
    return first, second


def one_instruction(text: str) -> str:
    """Of a list of steps, only the first."""
    return next(iter(text.strip().splitlines()), "")


def is_done(instruction: str) -> bool:
    """Only on its own: "say when it is done" is an instruction."""
    return instruction.strip(" .!").casefold() == "done"


def exchange(instruction: str, solution: str) -> list[str]:
    return [f"Instruction: {instruction}", f"Solution: {solution}"]
