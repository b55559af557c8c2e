"""Every benchmark in turn, each in its own process. Exits 1 if any target is missed."""

import subprocess
import sys

from harness import HERE

NAMES = (
    "accuracy",
    "calibration",
    "default_model",
    "forest",
    "online",
    "learners",
    "networks",
    "features",
    "live",
    "unattended",
    "promotion",
    "conversions",
    "serving",
    "scale",
    "shapes",
    "growth",
    "paper",
)
statuses = [subprocess.run([sys.executable, HERE / f"{name}.py"]).returncode for name in NAMES]
sys.exit(any(statuses))
