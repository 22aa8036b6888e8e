"""What users add: custom operators, C kernels, plugins and kernel targets."""
