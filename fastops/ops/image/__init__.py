"""Convolution, batch norm, pooling and augmentation."""
