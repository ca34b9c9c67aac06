"""Settings from the environment, which may change while the process runs."""

import os


def is_on(name: str) -> bool:
    """Whether a variable is set to anything but nothing or 0."""
    return os.environ.get(name, "") not in ("", "0")
