"""The key of the kernels' cache."""

import shutil
import subprocess
import sys
from pathlib import Path

import clickleaf


def test_a_constant_from_another_file_changes_the_key(tmp_path):
    copy = shutil.copytree(Path(clickleaf.__file__).parent, tmp_path / "clickleaf")
    script = "from clickleaf.learners import linear as m; from clickleaf.runtime import jit"
    command = [sys.executable, "-c", f"{script}; print(jit.sources_digest(m.__name__).hex())"]

    def key_after_changing(name):
        (copy / name).write_text((copy / name).read_text() + "# changed\n")
        return subprocess.check_output(command, cwd=tmp_path)

    assert key_after_changing("cli/main.py") == key_after_changing("serve/app.py") != key_after_changing("metrics.py")
