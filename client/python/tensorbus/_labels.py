"""What listings call a Python process that has chosen no label."""

import os
import sys


def name_of_script() -> str:
    """That of the file or module that was run. Only an interpreter that runs neither is "python"."""
    arguments = getattr(sys, "argv", None) or [""]
    name = os.path.basename(arguments[0])
    if name == "__main__.py":
        name = os.path.basename(os.path.dirname(os.path.abspath(arguments[0])))
    # While `python -m package.module` imports the package, the first argument is "-m".
    if name == "-m" and len(sys.orig_argv) > len(arguments):
        name = sys.orig_argv[-len(arguments)]
    return "python" if name in ("", "-", "-c") else name.encode(errors="backslashreplace").decode()
