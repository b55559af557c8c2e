"""The child process in which one copy of a collective runs. Operators know it by this name."""

import os
import pickle
import sys

from clickleaf.runtime.parallel import die_with_parent

if __name__ == "__main__":
    die_with_parent()
    program, given = pickle.load(sys.stdin.buffer)
    with os.fdopen(int(sys.argv[1]), "wb") as result:
        pickle.dump(program(given), result)
