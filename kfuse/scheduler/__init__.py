"""Queues, arrays and events, and the way from a launch to its plan and on to the device."""
