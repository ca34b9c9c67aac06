"""Show what the disk cache holds, or empty it."""

import argparse
import collections
from collections.abc import Sequence

from kfuse.cache import store


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("info", "clear"))


def run(arguments: argparse.Namespace) -> None:
    files = list(store.files())
    if arguments.action == "clear":
        store.remove(files)
        print(f"removed {_amount(files)} from {store.root()}")
        return
    limit, own = store.limit(), store.folder()
    kinds = collections.defaultdict(list)
    for file in files:
        kinds[file.path.name.partition("-")[0] if file.path.parent == own else "other versions"].append(file)
    print(f"{'folder':18}{store.root()}")
    print(f"{'limit':18}{f'{limit >> 20} MiB' if limit else 'the cache is off, since KFUSE_CACHE_MB is 0'}")
    print(f"{'in use':18}{_amount(files)}")
    for kind, alike in sorted(kinds.items()):
        print(f"  {kind:16}{_amount(alike)}")


def _amount(files: Sequence[store.File]) -> str:
    return f"{len(files)} {'entry' if len(files) == 1 else 'entries'}, {sum(f.nbytes for f in files) / 2**20:.1f} MiB"
