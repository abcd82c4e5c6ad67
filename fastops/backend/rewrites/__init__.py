"""Each file has one rewrite: `OPS`, the nodes that it starts from; `rewrite(graph, node)`, its pattern and conditions;
the function that takes the pattern's place; and `KERNELS`, the families which that runs.
"""
