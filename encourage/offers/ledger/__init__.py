"""The file that logs every wave, and its join with the outcomes."""
