"""The `kfuse` command. Each subcommand is a module with `configure` and `run`, whose docstring is its help."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from kfuse.errors import Error

_COMMANDS = ("cache", "demo", "exec", "info", "inspect", "run")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its status."""
    own, rest = _split(list(sys.argv[1:] if argv is None else argv))
    arguments = _parser(own[:1]).parse_args(own, argparse.Namespace(rest=rest))
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`; Python would complain when it flushes again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (Error, OSError, MemoryError) as error:
        print(f"kfuse: {str(error) or type(error).__name__}", file=sys.stderr)
        return 1
    return 0


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the words before the first `--`, and the rest with it. argparse would drop a `--` among the latter."""
    if words[:1] not in (["exec"], ["run"]) or "--" not in words:
        return words, []
    end = words.index("--")
    return words[:end], words[end:]


def _parser(named: list[str]) -> argparse.ArgumentParser:
    """A command that is named is the only one that is imported."""
    parser = argparse.ArgumentParser(prog="kfuse", description="Fuses hand-written GPU kernels at run time.")
    commands = parser.add_subparsers(dest="command", required=True)
    if not (wanted := [name for name in _COMMANDS if name in named]):
        from kfuse.cli.info import package_version

        parser.add_argument("--version", action="version", version=f"kfuse {package_version('kfuse')}")
    for name in wanted or _COMMANDS:
        module = importlib.import_module(f"kfuse.cli.{name}")
        module.configure(command := commands.add_parser(name, help=module.__doc__, description=module.__doc__))
        command.set_defaults(run=module.run)
    return parser
