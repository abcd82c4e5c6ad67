"""Several layers as one node of autograd, for eager training."""
