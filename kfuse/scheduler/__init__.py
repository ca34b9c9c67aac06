"""Queues, arrays and events; the command graph; the plan cache; reports."""
