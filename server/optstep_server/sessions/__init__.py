"""Sessions, and the one path of every step: stage, prepare, journal, commit."""
