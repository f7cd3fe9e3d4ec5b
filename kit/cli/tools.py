"""At a terminal, asks about the tools that a run would otherwise stop for."""

import argparse
import shlex
import sys

from kit.cli import options
from kit.errors import KitError


def ask_about_tools(error: KitError, args: argparse.Namespace) -> bool:
    """Whether the answers, now in `args`, let the command start again."""
    if not (hasattr(args, "real_tools") and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    from kit.runtime.tools.guard import UndeclaredTools

    if not isinstance(error, UndeclaredTools) or {*args.real_tools, *dict(args.stand_ins)}.issuperset(error.tools):
        return False
    _say(f"\nThe graph has tools that this command may call many times: {', '.join(error.tools)}.\n")
    while True:
        _say('Which may really run? Give their names, "all" or "none"; the others will answer "Done.". Enter stops: ')
        if not (chosen := options.names(sys.stdin.readline().replace(" ", ","))):
            return False
        real = {"all": error.tools, "none": []}.get(" ".join(chosen).lower(), chosen)
        if not (unknown := [name for name in real if name not in error.tools]):
            break
        _say(f"{unknown[0]} is not one of them.\n")
    others = [name for name in error.tools if name not in real]
    args.real_tools = [*args.real_tools, *real]
    args.stand_ins = [*args.stand_ins, *((name, "Done.") for name in others)]
    flags = [f"--real-tools={','.join(real)}"] * bool(real) + [f"--stand-ins={name}=Done." for name in others]
    _say(f"To skip this question next time, add: {shlex.join(flags)}\n")
    return True


def _say(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
