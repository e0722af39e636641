"""Figures that llama.cpp's programs print."""

import re
import subprocess


def reported(command, label="PPL =", cwd=None):
    """The number after `label`. llama.cpp can exit before its log is out, so it may take several runs."""
    for _ in range(30):
        done = subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True, errors="replace")
        if found := re.search(rf"{label}\s*([\d.]+)\s", done.stdout + done.stderr):
            return float(found[1])
    raise AssertionError(f"{command[0]} never printed {label!r}:\n{done.stderr[-2000:]}")
