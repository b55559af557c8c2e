"""Run every `sh` and `python` block of the README and the manual, in order, in one scratch folder.

Blocks marked `text` need a broker or run until they are stopped.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
environment = os.environ | {
    "CLICKLEAF_DOCS": str(ROOT / "docs"),
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}

with tempfile.TemporaryDirectory() as folder:
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
            print(f"{page.name}: {code.splitlines()[0]}", flush=True)
            command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
            subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL, timeout=900)
