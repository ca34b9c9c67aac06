"""The options that several subcommands take."""

import argparse


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", metavar="NAME", help="cuda, cuda:1, cpu or sim; by default the GPU if there is one, else the CPU"
    )


def add_reports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", action="store_true", help="print what was fused to stderr, at the end")
    parser.add_argument("--html", metavar="PATH", help="save what was fused as a page, at the end")
    parser.add_argument("--json", metavar="PATH", help="save what was fused as JSON, at the end")


def add_repeatable(parser: argparse.ArgumentParser, flag: str, *, dest: str, metavar: str, help: str) -> None:
    """Add an option whose values are collected in a list."""
    parser.add_argument(flag, dest=dest, metavar=metavar, help=help, action="append", default=[])


def add_preprocessor(parser: argparse.ArgumentParser) -> None:
    add_repeatable(parser, "-I", dest="folders", metavar="FOLDER", help="look for headers here too")
    add_repeatable(parser, "-D", dest="macros", metavar="NAME[=VALUE]", help="define a macro")


def for_preprocessor(arguments: argparse.Namespace) -> list[str]:
    """Return the options of `add_preprocessor` as a compiler takes them."""
    return [f"-I{folder}" for folder in arguments.folders] + [f"-D{macro}" for macro in arguments.macros]
