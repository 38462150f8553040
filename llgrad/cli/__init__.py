"""The `llgrad` command. Each subcommand is a module with a one-line docstring and `run()`.

One that takes options also has `add_arguments(parser)`, and its `run` receives them by name.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from llgrad import __version__

__all__ = ["main"]

_COMMANDS = ("demo", "devices", "explain", "fuzz", "cache")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    try:
        modules = {name: import_module(f"llgrad.cli.{name}") for name in _COMMANDS}
    except ValueError as error:  # the settings are read on import
        print(f"llgrad: {error}", file=sys.stderr)
        return 1
    parser = argparse.ArgumentParser(prog="llgrad", description="A JIT compiler for array code.")
    parser.add_argument("--version", action="version", version=f"llgrad {__version__}")
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", dest="command", required=True
    )
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    argv = sys.argv[1:] if argv is None else argv
    name = parser.parse_known_args(argv)[0].command
    # Only a parser without subcommands takes positional arguments after its options.
    options = vars(commands.choices[name].parse_intermixed_args(argv[argv.index(name) + 1 :]))
    try:
        status: int = modules[name].run(**options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 1
    except (OSError, RuntimeError, ValueError) as error:  # of a file, a device or a setting
        print(f"llgrad {name}: {error}", file=sys.stderr)
        return 1
    return status
