"""The accelerator's integer operators, with one module for each family.

A family module holds each operator's lowering, accumulator bound, integer evaluation and TOSA form,
and registers the operator. `registry` discovers the modules, so they are not listed anywhere.

The other modules are shared: `base` and `registry` define the interface, `lowering` is the entry
point, and `rescale`, `kernels`, `dot_product`, `memory_layout` and `convolution_plan` implement
the arithmetic. `tosa_graph` holds the building blocks of the TOSA forms.
"""
