"""The `kfuse` command. Each subcommand is a module with `configure` and `run`, whose docstring is its help."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from kfuse.cli import cache, demo, info, inspect, run
from kfuse.errors import Error

_COMMANDS = {"cache": cache, "demo": demo, "info": info, "inspect": inspect, "run": run}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its status."""
    own, passed_on = _split(list(sys.argv[1:] if argv is None else argv))
    arguments = _parser().parse_args(own, argparse.Namespace(passed_on=passed_on))
    try:
        _COMMANDS[arguments.command].run(arguments)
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
    """Return kfuse's words, and those for the program of `kfuse run`. argparse would drop a `--` among the latter."""
    if words[:1] != ["run"] or "--" not in words:
        return words, []
    end = words.index("--")
    return words[:end], words[end + 1 :]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kfuse", description="Fuses hand-written GPU kernels at run time.")
    parser.add_argument("--version", action="version", version=f"kfuse {info.package_version('kfuse')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser
