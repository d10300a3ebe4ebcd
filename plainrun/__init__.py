"""What every run needs and no paper mentions: flags, environments, checkpoints, logs and evaluation."""
