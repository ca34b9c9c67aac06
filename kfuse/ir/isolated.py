"""Runs LLVM in a process of its own, for IR on which it may abort or exit instead of reporting an error."""

import subprocess
import sys

from kfuse.ir.llvm import InvalidIRError
from kfuse.ir.model import NVPTX_TRIPLE

_PARSE = """
import sys
from llvmlite import binding
try:
    module = binding.parse_assembly(sys.stdin.buffer.read().decode())
    module.verify()
except RuntimeError as error:
    sys.exit(str(error))
"""
_EMIT = """
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(sys.argv[1]).create_target_machine(*sys.argv[2:], codemodel="default")
module.data_layout = str(machine.target_data)
print(machine.emit_assembly(module))
"""


def verify(text: str) -> None:
    _run(_PARSE, text)


def emit_ptx(text: str, architecture: str, ptx_version: int) -> str:
    return _run(_PARSE + _EMIT, text, NVPTX_TRIPLE, architecture, f"+ptx{ptx_version}")


def _run(script: str, text: str, *arguments: str) -> str:
    # -P keeps the user's own files, in the current folder, from shadowing the modules that the script imports.
    command = [sys.executable, "-P", "-c", script, *arguments]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    if done.returncode:
        raise InvalidIRError(done.stderr.decode(errors="replace").strip() or f"LLVM ended with {done.returncode}")
    return done.stdout.decode(errors="replace")
