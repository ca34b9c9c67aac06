"""From commands to their keys, and from keys to plans that are ready to run."""
