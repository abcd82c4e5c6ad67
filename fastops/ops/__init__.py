"""One file per op. Internal: the public functions are in `fastops.functional`."""
