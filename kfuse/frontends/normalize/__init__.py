"""Brings the IR of any front end into the one form that `Body` promises."""

from kfuse.frontends.normalize.pipeline import normalize

__all__ = ["normalize"]
