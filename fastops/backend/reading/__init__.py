"""From Dynamo's graph to one spelling of its mathematics."""

from fastops.backend.reading import layer_calls, products, tensor_calls  # noqa: F401  (they register themselves)
