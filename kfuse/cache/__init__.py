"""The disk cache. Each stage keeps what it makes on a `Shelf`, under a key made of everything that it read."""

from kfuse.cache.shelf import Shelf, digest

__all__ = ["Shelf", "digest"]
