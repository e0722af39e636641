"""The source's `tl_cuda_*` functions, by family. `tljax.ffi` exports them."""
