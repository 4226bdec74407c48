"""Run this task's share of the unittest tests under the working directory."""

import os
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path

REPORT = Path("/task/out/report.txt")


def cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from cases(test)
        else:
            yield test


def main() -> int:
    index, count = int(os.environ["BOBBIN_TASK_INDEX"]), int(os.environ["BOBBIN_TASK_COUNT"])
    tests = list(cases(unittest.defaultTestLoader.discover(".")))
    if not tests:
        sys.exit("the repository has no unittest tests")
    with REPORT.open("w") as report:
        result = unittest.TextTestRunner(report, verbosity=2).run(unittest.TestSuite(tests[index::count]))
    print(REPORT.read_text(), end="")
    return 0 if result.wasSuccessful() else 1


if __name__ == "__main__":
    sys.exit(main())
