"""Proves which launches can be merged, and merges them. Pure: launches and a target in, a plan and IR out."""
