// Rewrites what GCC cannot read of CUDA C++. Lines keep their numbers.
#pragma once

#include <string>

namespace emulator {

// Replaces inline PTX by calls of include/ptx.h, and gives `__shared__` variables their memory.
std::string translate(std::string text);

// Adds an `Entry` for each kernel.
std::string export_kernels(std::string text);

}  // namespace emulator
