"""Compiled kernels. Importing this package registers them as the `native` target."""
