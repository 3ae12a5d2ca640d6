"""The Python API: one function for each command. `isp2npu` re-exports them."""
