"""The models and data of the manual, which `microtwin examples` copies."""
