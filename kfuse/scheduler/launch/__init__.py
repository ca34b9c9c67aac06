"""From a call and its arguments to commands."""
