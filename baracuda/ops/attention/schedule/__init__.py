"""From a batch to a work list: query tiles, key splits and their order, made on the host or by a kernel."""
