"""Other libraries on the standard problems. Each is imported only when it is timed."""
