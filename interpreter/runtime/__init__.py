"""Executing a configured graph, under either allocator."""
