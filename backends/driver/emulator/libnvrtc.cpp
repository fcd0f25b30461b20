// Stands in for NVRTC. The "cubin" that it makes is a shared library for the host, compiled by GCC.
//
// The build defines COMPILER, SOURCE_FOLDER, MODULE_FOLDER and DRIVER_LIBRARY. kernel.flags has the options that
// decide results, those that call the checks, and last those that turn off passes which cost more time than they save.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "include/interface.h"
#include "translate.h"

namespace {

using std::string;

enum Status { SUCCESS = 0, INVALID_OPTION = 5, COMPILATION = 6, INTERNAL_ERROR = 11 };

constexpr int CAPABILITIES[] = {75, 80, 86, 89, 90, 120};

constexpr char COMMAND[] = COMPILER " '@" SOURCE_FOLDER "/kernel.flags' -I'" SOURCE_FOLDER "/include' -include module.h"
                                    " -shared -fPIC -nostdinc -nostdlib kernel.cpp '" DRIVER_LIBRARY "' -o kernel.so";

struct Program {
  string text, log, image;
};

string contents(const string& path) { return (std::ostringstream() << std::ifstream(path).rdbuf()).str(); }

// Compiles a program, or takes it from the folder of modules. Many models have the same kernel under different names,
// so modules are kept without their names.
Status compile(Program& program, int capability) {
  string text = emulator::translate(program.text);
  const string name = emulator::export_kernel(text).substr(0, emulator::MAX_NAME_BYTES - 1);
  const string key = std::to_string(capability) + "-" + std::to_string(std::hash<string>()(text));
  const string module = MODULE_FOLDER "/" + key + ".so";
  if (!std::filesystem::exists(module)) {
    std::filesystem::create_directories(MODULE_FOLDER);
    string folder = MODULE_FOLDER "/XXXXXX";
    if (!mkdtemp(folder.data())) return INTERNAL_ERROR;
    std::ofstream(folder + "/kernel.cpp") << text;
    const string definition = " -DEMULATED_CAPABILITY=" + std::to_string(capability);
    const bool failed = std::system(("cd '" + folder + "' && " + COMMAND + definition + " 2>log").c_str());
    program.log = contents(folder + "/log");
    if (!failed) std::filesystem::rename(folder + "/kernel.so", module);
    std::filesystem::remove_all(folder);
    if (failed) return COMPILATION;
  }
  program.image = contents(module);
  const size_t place = program.image.find(UNNAMED_KERNEL);
  if (place != string::npos) strcpy(&program.image[place], name.c_str());
  return SUCCESS;
}

Status output(auto* place, auto value) { return *place = value, SUCCESS; }
Status copy(char* to, const string& from, size_t bytes) { return memcpy(to, from.c_str(), bytes), SUCCESS; }

}  // namespace

extern "C" {

// No real NVRTC has this version, so neither takes the other's kernels from the cache.
Status nvrtcVersion(int* major, int* minor) { return output(major, 13), output(minor, 99); }
Status nvrtcGetNumSupportedArchs(int* count) { return output(count, std::size(CAPABILITIES)); }
Status nvrtcGetSupportedArchs(int* each) { return std::ranges::copy(CAPABILITIES, each), SUCCESS; }

const char* nvrtcGetErrorString(Status status) {
  if (status == INVALID_OPTION) return "NVRTC_ERROR_INVALID_OPTION";
  return status == COMPILATION ? "NVRTC_ERROR_COMPILATION" : "NVRTC_ERROR_INTERNAL_ERROR";
}

Status nvrtcCreateProgram(Program** program, const char* text, const char*, int, const char**, const char**) {
  return output(program, new Program{text, "", ""});
}

Status nvrtcDestroyProgram(Program** program) { return delete *program, SUCCESS; }

// The emulator never contracts FMAs, so it insists on the option that tells NVRTC not to.
Status nvrtcCompileProgram(Program* program, int count, const char** options) {
  int capability = 0;
  if (count != 2 || sscanf(options[0], "--gpu-architecture=sm_%d", &capability) != 1) return INVALID_OPTION;
  return options[1] == string("--fmad=false") ? compile(*program, capability) : INVALID_OPTION;
}

Status nvrtcGetProgramLogSize(Program* program, size_t* bytes) { return output(bytes, program->log.size() + 1); }
Status nvrtcGetProgramLog(Program* program, char* to) { return copy(to, program->log, program->log.size() + 1); }
Status nvrtcGetCUBINSize(Program* program, size_t* bytes) { return output(bytes, program->image.size()); }
Status nvrtcGetCUBIN(Program* program, char* to) { return copy(to, program->image, program->image.size()); }
Status nvrtcGetPTXSize(Program*, size_t*) { return INTERNAL_ERROR; }
Status nvrtcGetPTX(Program*, char*) { return INTERNAL_ERROR; }
}
