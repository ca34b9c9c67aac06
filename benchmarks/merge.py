"""Merges a run into a saved results file. `merge.py SAVED.json RUN.json` does so for a run that has ended."""

import json
import sys
from pathlib import Path

from targets import Results

MUST_AGREE = ("hardware", "size")


class MergeError(Exception):
    """A results file cannot be read, or its figures cannot stand beside a run's."""


def read(path: Path) -> Results:
    try:
        results = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise MergeError(f"cannot read {path}: {error}") from None
    if not isinstance(results, dict) or "hardware" not in results:
        raise MergeError(f"{path} holds no results of the benchmark")
    return results


def merged(path: Path, run: Results) -> Results:
    """Return the saved results with each row that the run has measured added or replaced."""
    saved = read(path)
    for key in MUST_AGREE:
        if key in saved and key in run and saved[key] != run[key]:
            raise MergeError(f"cannot merge into {path}: its {key} is {saved[key]}, and the run's is {run[key]}")
    return saved | {key: saved.get(key, {}) | each if isinstance(each, dict) else each for key, each in run.items()}


def write(results: Results, path: Path) -> None:
    """If writing fails, a file that was there is unchanged."""
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_text(json.dumps(results, indent=1) + "\n")
    unfinished.replace(path)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    saved_path, run_path = map(Path, sys.argv[1:])
    try:
        write(merged(saved_path, read(run_path)), saved_path)
    except (MergeError, OSError) as error:
        sys.exit(str(error))
