"""The emulator's own kind of module, by which a fused kernel reaches it through `cuModuleLoadData`."""

import pickle
import struct

from kfuse.backends.device import NamedArray
from kfuse.frontends.listing import Listing

MAGIC = b"\x7fkfuse\0\0"
HEADER = struct.Struct("<8sQ")  # the magic, and the length of what follows


def image_of(listing: Listing, members: tuple[str, ...], arrays: tuple[NamedArray, ...]) -> bytes:
    """Return a module whose one function is `listing.name`. `members` and `arrays` are those of a `Call`."""
    payload = pickle.dumps((listing, members, arrays))
    return HEADER.pack(MAGIC, len(payload)) + payload


def contents_of(image: bytes) -> tuple[Listing, tuple[str, ...], tuple[NamedArray, ...]]:
    listing, members, arrays = pickle.loads(image[HEADER.size :])
    return listing, members, arrays
