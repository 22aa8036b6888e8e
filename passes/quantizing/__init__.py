"""Post-training quantisation: from a float model and samples to an int8 or 16x8 model.

`preparing` makes a plain float graph, and `statistics` runs samples through it. `scales` chooses
each activation's range, `weights` rounds the weights, and `converting` writes the new model.
"""

from microtwin.passes.quantizing.converting import equalized_tensors, quantize_graph
from microtwin.passes.quantizing.preparing import prepare_float_graph
from microtwin.passes.quantizing.scales import Recipe
from microtwin.passes.quantizing.statistics import Statistics
