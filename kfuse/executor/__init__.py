"""The executor: C that matches commands against a plan's key, copies their argument bytes, and launches.

`executor.h` describes it, `library` loads it, and `tables` writes what it reads.
"""
