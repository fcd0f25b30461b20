//! Fusion passes, the memory plan and the lowering to CPU kernels.
