"""What happens when the user imports `numba.cuda`."""

import importlib

from kfuse.backends.registry import default_is_on_the_host
from kfuse.interop.numba import entries


def on_import() -> None:
    """Load a queue's hooks, and stand in for Numba's GPU if the default device is the host.

    Scripts make arrays before any region, and a loop that gains nothing would lose the 30 ms that loading takes.
    """
    try:
        importlib.import_module("kfuse.interop.numba.catching")
        if not default_is_on_the_host():
            return
        from kfuse.interop.numba import stand_in
    except ImportError:  # the first region warns of it
        return
    entries.on_opening()
    stand_in.install()
