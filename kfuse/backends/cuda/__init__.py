"""The `cuda` device, and all that talks to the driver."""
