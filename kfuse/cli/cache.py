"""Show what the disk cache holds, or empty it."""

import argparse
import collections
import os
from collections.abc import Sequence
from pathlib import Path

from kfuse.cache import store


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("info", "clear"))


def run(arguments: argparse.Namespace) -> None:
    files = list(store.files())
    if arguments.action == "clear":
        store.remove(files)
        print(f"removed {_amount(files)} from {store.root()}")
    else:
        _describe(files)


def _describe(files: Sequence[store.File]) -> None:
    root, limit, own_folder = store.root(), store.limit(), store.folder()
    kinds = collections.defaultdict(list)
    for file in files:
        kind = file.path.name.partition("-")[0] if file.path.parent == own_folder else "other versions"
        kinds[kind].append(file)
    warning = "" if _can_fill(own_folder) else " (it cannot be written, so nothing is kept: set KFUSE_CACHE_DIR)"
    rows = {
        "folder": f"{root}{warning}",
        "limit": f"{limit >> 20} MiB" if limit else "the cache is off, since KFUSE_CACHE_MB is 0",
        "in use": _amount(files),
        **{f"  {kind}": _amount(alike) for kind, alike in sorted(kinds.items())},
    }
    for name, text in rows.items():
        print(f"{name:18}{text}")


def _can_fill(folder: Path) -> bool:
    """Whether files can be made in a folder that may not exist yet."""
    folder = folder.absolute()
    nearest = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _amount(files: Sequence[store.File]) -> str:
    return f"{len(files)} {'entry' if len(files) == 1 else 'entries'}, {sum(f.nbytes for f in files) / 2**20:.1f} MiB"
