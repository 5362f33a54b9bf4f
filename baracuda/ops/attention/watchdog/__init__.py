"""Keeping each submit short enough for a desktop GPU's watchdog. Plans use only `cutting.timed_passes`."""
