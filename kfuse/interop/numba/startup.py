"""What happens when the user imports `numba.cuda`."""

import contextlib
import importlib

from kfuse.backends.registry import default_is_on_the_host
from kfuse.interop.numba import entries


def on_import() -> None:
    """Stand in for Numba's GPU if the default device is the host. Scripts make arrays before any region."""
    with contextlib.suppress(ImportError):  # the first region warns of it
        importlib.import_module("kfuse.interop.numba.catching")  # a loop that gains nothing would lose these 30 ms
        if default_is_on_the_host():
            from kfuse.interop.numba import stand_in

            entries.on_opening()
            stand_in.install()
