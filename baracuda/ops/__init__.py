"""The ops. Each folder holds one family: its validation, reference, cpu version and launches."""
