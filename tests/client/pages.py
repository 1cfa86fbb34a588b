"""Runs the examples of a page, as a reader would in a checkout."""

import os
import re
import subprocess
import sys

from harness import BIN, ROOT


def run_page(name, directory, address, replace=("", "")):
    """Each Python or shell block is a program of its own. Gives all that they printed.

    A `console` block is not run: it installs or starts what the test already has.
    """
    page = (ROOT / "docs/how-to" / name).read_text().replace(*replace)
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert blocks
    for linked in ("clients", "build"):
        (directory / linked).symlink_to(ROOT / linked)
    env = os.environ | {
        "FITD_SERVER": address,
        "FITD_DEVICE": "cpu",
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT / 'clients/python'}:{os.environ.get('PYTHONPATH', '')}",
    }
    programs = {"python": [sys.executable, "-c"], "sh": ["bash", "-ec"]}
    return "".join(
        subprocess.check_output([*programs[language], code], cwd=directory, env=env, text=True)
        for language, code in blocks
    )
