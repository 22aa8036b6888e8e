"""The row tiler: how each kind of layer computes some rows of its output with stock operators.

Splitting chains these tiles across layers. Repairs and simplifications use them for one layer.
"""
