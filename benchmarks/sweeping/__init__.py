"""Plan many runs and carry them out, for sweep.py and tune.py."""
