"""The runtime graph, its nodes, the two dispatch tables and the arithmetic that kernels share."""
