"""Run a script, and give it SIGTERM when standard input closes: python tether.py SCRIPT [FLAGS...]

The sweep holds the other end of that pipe. The system closes it however the sweep ends, even by kill -9, so
no run trains on alone. On Windows, this is also the only way for a SIGTERM to reach the script's handler.

The exit status tells a fault of the machine, such as a full disk or a locked folder, from one of the run.
"""

import os
import runpy
import signal
import sys
import threading
import traceback
from contextlib import suppress

TRY_AGAIN = 75  # EX_TEMPFAIL of sysexits.h


def stop_when_closed(pipe: int) -> None:
    os.read(pipe, 1)
    signal.raise_signal(signal.SIGTERM)


def came_from_the_system(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, OSError) or came_from_the_system(error.__context__))


def main() -> None:
    threading.Thread(target=stop_when_closed, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a script that asks for input must not wait for ever
    del sys.argv[0]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(sys.argv[0])  # as if Python had been given the script itself
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except (Exception, SystemExit) as end:
        if not came_from_the_system(end):
            raise
        if not isinstance(end, SystemExit):  # before which the script has given its own message
            with suppress(OSError):
                traceback.print_exc()
        sys.exit(TRY_AGAIN)


if __name__ == "__main__":
    main()
