"""Matrix products, linear layers and MLPs."""
