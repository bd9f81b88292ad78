"""The start-up check of the GPU kernels against their references. `gpu/checker.py` runs it.

Each op has one case. A case gets the op, an `Inputs`, and the arguments of a call that the model made in a rehearsal,
which is a forward pass in which no kernel runs. The case runs the op on random data, and raises `Mismatch` if the
result is wrong.

Triton compiles a variant of a kernel for each combination of strides, alignments and constants, and a case has to
launch the variants that the model's call would. So it overwrites that call's activations in place, which also costs no
memory, and makes its other tensors with `Inputs.like`. It never writes to weights or to the engine's tables.
"""
