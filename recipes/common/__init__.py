"""What both recipes need to run: flags, run folders, safe writes, signals and ranks."""
