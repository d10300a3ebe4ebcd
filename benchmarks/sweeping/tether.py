"""Run a script, and give it SIGTERM when standard input closes: python tether.py SCRIPT [FLAGS...]

The sweep holds the other end of that pipe. The system closes it however the sweep ends, even by kill -9, so
no run trains on alone. On Windows, this is also the only way for a SIGTERM to reach the script's handler.
"""

import os
import runpy
import signal
import sys
import threading


def stop_when_closed(pipe: int) -> None:
    os.read(pipe, 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=stop_when_closed, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a script that asks for input must not wait for ever
    del sys.argv[0]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(sys.argv[0])  # as if Python had been given the script itself
    runpy.run_path(sys.argv[0], run_name="__main__")
