"""The back ends, which execute the primitives that operators configure."""
