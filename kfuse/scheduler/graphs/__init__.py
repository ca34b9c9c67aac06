"""Recorded graphs: writing commands down, and replaying them."""
