// The emulator's translation of CUDA C++, as a filter.
#include "../translate.h"

#include <iostream>
#include <sstream>

int main() { std::cout << emulator::translate((std::ostringstream() << std::cin.rdbuf()).str()); }
