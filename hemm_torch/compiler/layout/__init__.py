"""The pass that gives each value a layout and each matrix product a kernel."""
