"""Open a policy and play it, for evaluate.py, export.py and importance.py."""
