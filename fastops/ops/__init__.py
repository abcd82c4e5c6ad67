"""One file per op, in a folder for its kind. Internal: the public functions are in `fastops.functional`."""
