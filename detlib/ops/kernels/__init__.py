"""Triton kernels, imported only when one is about to run.

Sizes that change from batch to batch are `do_not_specialize`, so that a new image shape never
recompiles. Loops with run-time bounds are `while` loops, the only kind that Triton 3.6's
interpreter takes.
"""
