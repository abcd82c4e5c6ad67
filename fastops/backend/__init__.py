"""`torch.compile(model, backend="fastops")`. docs/backend.md is the guide."""

from fastops.backend import accelerate_name
from fastops.backend.catalog import register
from fastops.backend.entry import compile_graph
from fastops.backend.graph import Graph
from fastops.backend.outcome import Report, report
from fastops.backend.values import Leave

__all__ = ["Graph", "Leave", "Report", "compile_graph", "register", "report"]

accelerate_name.add()
