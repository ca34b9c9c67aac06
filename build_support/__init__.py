"""Builds kfuse's C libraries when it is installed. This package itself is not installed."""
