"""PID 1 of the hub or of a node: seals it and runs one command. When that ends, all in it does."""

import os
import signal
import sys

from tests.lab.processes import ROOT
from tests.node import isolation
from tests.node.host import Denied

_LIFETIME = 2 * 3600


def main():
    split = sys.argv.index("--")
    (name, *cgroup_folders), command = sys.argv[1:split], sys.argv[split + 1 :]
    try:
        isolation.seal(name, cgroup_folders)
    except (Denied, PermissionError) as reason:
        sys.exit(str(reason))
    os.chdir(ROOT)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"{name} has outlived its time."))
    signal.alarm(_LIFETIME)
    # Ctrl-C reaches the command too, which then ends by itself.
    signal.signal(signal.SIGINT, lambda *_: None)
    child = os.posix_spawnp(command[0], command, os.environ)
    while True:
        pid, status = os.wait()
        if pid == child:
            sys.exit(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main()
