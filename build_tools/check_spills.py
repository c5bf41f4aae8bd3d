"""Fails if a Hopper image spills in a main loop: `python -m build_tools.check_spills CUBIN...`."""

import hashlib
import importlib.resources
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .cache import cached
from .triton_images import default_jobs, source_key

_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(.*?)\s*;")
_BRANCH = re.compile(r"\bBRA\b.*`\((.+)\)")
_SPILL = re.compile(r"\b(LDL|STL)\b")
_MATRIX = re.compile(r"\b[HQ]GMMA\b")


def main_loops(disassembly: str) -> list[list[str]]:
    """The innermost loops that hold a matrix instruction."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops: list[range] = []
    for line in disassembly.splitlines():
        if line.endswith(":"):
            labels[line[:-1].strip()] = len(instructions)
        elif found := _INSTRUCTION.match(line):
            instructions.append(found[1])
            if (branch := _BRANCH.search(found[1])) and branch[1] in labels:
                body = instructions[labels[branch[1]] :]
                # Slow paths lie after the exit and jump back, which is no loop.
                if "EXIT" not in body and any(_MATRIX.search(each) for each in body):
                    loops.append(range(labels[branch[1]], len(instructions)))
    return [
        instructions[loop.start : loop.stop]
        for loop in loops
        if not any(other != loop and other[0] in loop and other[-1] in loop for other in loops)
    ]


def fault_in(disassembly: str) -> str | None:
    loops = main_loops(disassembly)
    if _MATRIX.search(disassembly) and not loops:
        return "no main loop was found"
    spills = sum(bool(_SPILL.search(each)) for loop in loops for each in loop)
    return f"{spills} spill instructions in a main loop" if spills else None


def disassemble(cubin: Path) -> str:
    # Not every CUDA toolkit has the disassembler, but Triton does.
    nvdisasm = importlib.resources.files("triton") / "backends/nvidia/bin/nvdisasm"
    command = [str(nvdisasm), "--print-code", str(cubin)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def verdict_on(cubin: Path) -> str:
    """The fault, or nothing. It is cached, because the disassembler takes half a second."""
    digest = hashlib.sha256(cubin.read_bytes()).hexdigest()
    key = f"{source_key('build_tools.check_spills')} {digest}"
    return cached(key, lambda: (fault_in(disassemble(cubin)) or "").encode()).decode()


def main() -> None:
    cubins = [Path(name) for name in sys.argv[1:]]
    with ThreadPoolExecutor(default_jobs()) as pool:
        verdicts = zip(cubins, pool.map(verdict_on, cubins), strict=True)
        faults = [f"{cubin.stem}: {fault}" for cubin, fault in verdicts if fault]
    if faults or not cubins:
        sys.exit("\n".join(faults) or __doc__)
    print(f"No spill in a main loop of {len(cubins)} images")


if __name__ == "__main__":
    main()
