"""Fuses any program's launches, from between the program and the driver.

`start` runs a command with the `forwarder`, which is C, in the driver's place. Each process that uses the GPU gets a
`session` from a `daemon`, and the two exchange `messages`. The session makes every decision.
"""
