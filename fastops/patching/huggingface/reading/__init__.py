"""Finds out what a module computes, by running its forward on probes. docs/patching.md says why that is a proof."""
