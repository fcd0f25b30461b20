// Stands in for NVRTC. The "cubin" that it makes is a shared library for the host, compiled by GCC.
//
// The build defines COMPILER, INCLUDE_FOLDER and DRIVER_LIBRARY.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace {

using std::string;

enum Status { SUCCESS = 0, INVALID_OPTION = 5, COMPILATION = 6, INTERNAL_ERROR = 11 };

constexpr int CAPABILITIES[] = {75, 80, 86, 89, 90, 120};

constexpr char COMMAND[] =
    COMPILER " -std=c++20 -O1 -march=native -w -fmax-errors=5 -ffp-contract=off -fno-math-errno -fno-strict-aliasing"
             " -fwrapv -fno-exceptions -fno-stack-protector -fsanitize=thread --param=tsan-instrument-func-entry-exit=0"
             " -fsanitize=shift-exponent,integer-divide-by-zero,bounds -fno-sanitize-recover=all"
             " -pipe -shared -fPIC -fno-plt -nostdinc -nostdlib -I'" INCLUDE_FOLDER "' -include builtins.h"
             " kernel.cpp '" DRIVER_LIBRARY "' -o kernel.so";

struct Program {
  string text, log, image;
};

// The place of the bracket that closes the one at `open`.
size_t closing(const string& text, size_t open) {
  for (int depth = 0; open < text.size(); open++) {
    depth += (text[open] == '(') - (text[open] == ')');
    if (depth == 0) break;
  }
  return open;
}

// `"add.s32 %0, %2, %1;" : "=r"(x) : "r"(y), "r"(z)` becomes `ptx::add_s32(x, z, y)`.
string call_for(const string& statement) {
  const size_t end_of_code = statement.find(';');
  string code = statement.substr(0, end_of_code);
  std::erase(code, '"');
  std::vector<string> operands;
  for (size_t open = end_of_code; (open = statement.find('(', open)) != string::npos; open += operands.back().size()) {
    operands.push_back(statement.substr(open, closing(statement, open) + 1 - open));
  }

  string opcode, arguments;
  std::istringstream(code) >> opcode;
  std::ranges::replace(opcode, '.', '_');
  for (size_t at = 0; (at = code.find('%', at)) != string::npos;) {
    arguments += (arguments.empty() ? "" : ", ") + operands.at(std::stoul(code.substr(++at)));
  }
  return "ptx::" + opcode + "(" + arguments + ")";
}

// Replaces inline PTX and exports the kernels. Lines keep their numbers.
string translate(string text) {
  for (const string keyword : {"asm(", "asm volatile("}) {
    for (size_t start = 0; (start = text.find(keyword, start)) != string::npos;) {
      const size_t open = start + keyword.size() - 1, close = closing(text, open);
      const string statement = text.substr(open + 1, close - open - 1);
      text.replace(start, close + 1 - start, call_for(statement) + string(std::ranges::count(statement, '\n'), '\n'));
    }
  }
  const string marker = "__global__ void", bounds = "__launch_bounds__";
  for (size_t start = 0; (start = text.find(marker, start)) != string::npos;) {
    start = text.find_first_not_of(' ', start + marker.size());
    if (text.compare(start, bounds.size(), bounds) == 0) start = closing(text, start + bounds.size()) + 1;
    text += "\nEXPORT_KERNEL(" + text.substr(start, text.find('(', start) - start) + ")";
  }
  return text;
}

string contents(const string& path) { return (std::ostringstream() << std::ifstream(path).rdbuf()).str(); }

Status compile(Program& program, int capability) {
  string folder = std::filesystem::temp_directory_path() / "emulated-nvrtc-XXXXXX";
  if (!mkdtemp(folder.data())) return INTERNAL_ERROR;
  std::ofstream(folder + "/kernel.cpp") << translate(program.text);
  const string definition = " -DEMULATED_CAPABILITY=" + std::to_string(capability);
  const bool failed = std::system(("cd '" + folder + "' && " + COMMAND + definition + " 2>log").c_str());
  program.log = contents(folder + "/log");
  program.image = contents(folder + "/kernel.so");
  std::filesystem::remove_all(folder);
  return failed ? COMPILATION : SUCCESS;
}

Status give(auto* place, auto value) { return *place = value, SUCCESS; }
Status copy(char* to, const string& from, size_t bytes) { return memcpy(to, from.c_str(), bytes), SUCCESS; }

}  // namespace

extern "C" {

// No real NVRTC has this version, so neither takes the other's kernels from the cache.
Status nvrtcVersion(int* major, int* minor) { return give(major, 13), give(minor, 99); }
Status nvrtcGetNumSupportedArchs(int* count) { return give(count, std::size(CAPABILITIES)); }
Status nvrtcGetSupportedArchs(int* each) { return std::ranges::copy(CAPABILITIES, each), SUCCESS; }

const char* nvrtcGetErrorString(Status status) {
  if (status == INVALID_OPTION) return "NVRTC_ERROR_INVALID_OPTION";
  return status == COMPILATION ? "NVRTC_ERROR_COMPILATION" : "NVRTC_ERROR_INTERNAL_ERROR";
}

Status nvrtcCreateProgram(Program** program, const char* text, const char*, int, const char**, const char**) {
  return give(program, new Program{text, "", ""});
}

Status nvrtcDestroyProgram(Program** program) { return delete *program, SUCCESS; }

// It never contracts, so it insists on being told not to.
Status nvrtcCompileProgram(Program* program, int count, const char** options) {
  int capability = 0;
  if (count != 2 || sscanf(options[0], "--gpu-architecture=sm_%d", &capability) != 1) return INVALID_OPTION;
  return options[1] == string("--fmad=false") ? compile(*program, capability) : INVALID_OPTION;
}

Status nvrtcGetProgramLogSize(Program* program, size_t* bytes) { return give(bytes, program->log.size() + 1); }
Status nvrtcGetProgramLog(Program* program, char* to) { return copy(to, program->log, program->log.size() + 1); }
Status nvrtcGetCUBINSize(Program* program, size_t* bytes) { return give(bytes, program->image.size()); }
Status nvrtcGetCUBIN(Program* program, char* to) { return copy(to, program->image, program->image.size()); }
Status nvrtcGetPTXSize(Program*, size_t*) { return INTERNAL_ERROR; }
Status nvrtcGetPTX(Program*, char*) { return INTERNAL_ERROR; }
}
