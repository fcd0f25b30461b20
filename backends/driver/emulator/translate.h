// Rewrites what GCC cannot read of CUDA C++. Lines keep their numbers.
#pragma once

#include <string>

namespace emulator {

// Replaces inline PTX by calls of include/ptx.h, and gives `__shared__` variables their memory.
std::string translate(std::string text);

// Gives the module's kernel a fixed name and an `Entry`, and returns the name that it had, or nothing if there is none.
std::string export_kernel(std::string& text);

}  // namespace emulator
