"""From Python functions that describe vector code to machine code. Nothing here knows a model."""
