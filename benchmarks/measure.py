"""Run a command, and write its wall time, CPU time and peak kilobytes to a file: measure.py FILE COMMAND..."""

import os
import sys
import time
from pathlib import Path

start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
Path(sys.argv[1]).write_text(f"{time.perf_counter() - start} {usage.ru_utime + usage.ru_stime} {usage.ru_maxrss}")
sys.exit(os.waitstatus_to_exitcode(status))
