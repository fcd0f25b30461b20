// Stands in for NVIDIA's driver (libcuda), with one GPU. Queued work runs as late as CUDA allows: only when it is
// waited for. `EMULATED_CUDA_*` environment variables choose the card, and make it fail in various ways.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "machine.h"
#include "peers.h"

namespace {

using namespace emulator;

#define RESULTS(X)                                                                                      \
  X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NO_DEVICE, 100) X(INVALID_IMAGE, 200) X(INVALID_CONTEXT, 201) \
  X(NO_BINARY_FOR_GPU, 209) X(ECC_UNCORRECTABLE, 214) X(NOT_FOUND, 500) X(ILLEGAL_ADDRESS, 700)           \
  X(LAUNCH_FAILED, 719) X(SYSTEM_DRIVER_MISMATCH, 803)
#define ENUMERATOR(name, number) name = number,
enum Result { SUCCESS = 0, RESULTS(ENUMERATOR) };

long env_setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text ? atol(text) : otherwise;
}

const size_t TOTAL_BYTES = 16ul << 30;
const int VERSION = env_setting("EMULATED_CUDA_VERSION", 13000);
const int CAPABILITY = env_setting("EMULATED_CUDA_CAPABILITY", 90);
const int MULTIPROCESSOR_COUNT = env_setting("EMULATED_CUDA_MULTIPROCESSORS", 4);
const size_t SHARED_LIMIT = shared_bytes_of_card(CAPABILITY);
const Result INIT_RESULT = Result(env_setting("EMULATED_CUDA_INIT_RESULT", SUCCESS));
size_t free_bytes = env_setting("EMULATED_CUDA_FREE_BYTES", TOTAL_BYTES);
const bool HAS_VIRTUAL_MEMORY = env_setting("EMULATED_CUDA_VIRTUAL_MEMORY", 1);
const size_t MAX_REGISTERED_BYTES = env_setting("EMULATED_CUDA_PINNED_BYTES", -1);
// Real cards map 2 MiB at a time, which would hide accesses just past the end of a buffer.
const size_t GRANULARITY = sysconf(_SC_PAGESIZE);
long launches_until_lost = env_setting("EMULATED_CUDA_LAUNCHES", -1);

// The sizes of allocations, by their first address.
struct Heap : std::map<const void*, size_t> {
  // New memory holds a pattern and not zeros, since CUDA's is arbitrary.
  void* allocate(size_t bytes) {
    void* start = memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xa5, bytes);
    emplace(start, bytes);
    return start;
  }

  // The allocation that holds an address, or an empty span.
  Bytes around(const void* address) const {
    auto next = upper_bound(address);
    if (next-- == begin()) return {};
    const Bytes all(static_cast<const std::byte*>(next->first), next->second);
    return holds(all, address, 1) ? all : Bytes();
  }

  bool has(const void* start, size_t bytes) const { return holds(around(start), start, bytes); }
} device, pinned;

// Physical memory, which lives while it has a handle or a mapping.
struct Physical {
  size_t bytes;
  ~Physical() { free_bytes += bytes; }
};

// Reserved ranges of addresses. The front of one that is accessible is an allocation of `device` too.
Heap reserved;
std::map<const void*, std::shared_ptr<Physical>> mappings;

struct Function {
  std::string name;
  Entry entry;
  unsigned max_shared_bytes = 48 << 10;
};

struct Module {
  void* library;
  std::deque<Function> functions;
};

struct Node;
using Graph = std::vector<Node>;

struct Stream {
  std::deque<std::function<Result()>> queue;
  size_t done = 0;
  size_t launches = 0;
  // While it is being captured: the graph, and the handles of the nodes that the next work depends on.
  Graph* capture = nullptr;
  std::vector<size_t> leaves;
};

struct Event {
  Stream* stream = nullptr;
  // The event is reached once this much of the stream's work is done.
  size_t after = 0;
};

struct NodeParameters {
  Function* function;
  Index grid, cube;
  unsigned shared_bytes;
  void **arguments, **extra;
};

// A launch or an exchange between ranks, alone or as a node of a CUDA graph.
struct Node {
  std::string kernel;
  Launch launch;
  // The nodes that it depends on.
  std::vector<size_t> after;
  Exchange exchange = {};
};

std::mutex lock;
int retains = 0;
thread_local bool is_current = false;
// The first failure of queued work, which every call then returns until the context is destroyed.
Result sticky_error = SUCCESS;
std::string fault_message;

#define NEED_CONTEXT               \
  std::lock_guard guard(lock);     \
  if (!is_current || retains == 0) return INVALID_CONTEXT
#define NEED_WORKING_CONTEXT \
  NEED_CONTEXT;              \
  if (sticky_error) return sticky_error

// Stores a call's output, and succeeds.
Result output(auto* place, auto value) {
  *place = value;
  return SUCCESS;
}

Result destroy(auto* handle) {
  delete handle;
  return SUCCESS;
}

Result queue(Stream* stream, std::function<Result()> work) {
  if (stream->capture) return INVALID_VALUE;
  stream->queue.push_back(work);
  return SUCCESS;
}

// Runs a stream's queued work until `until` items of it are done, or one fails.
Result drain(Stream* stream, size_t until) {
  while (stream->done < until && !sticky_error) {
    sticky_error = stream->queue.front()();
    stream->queue.pop_front();
    stream->done++;
  }
  return sticky_error;
}

Result queue_copy(Stream* stream, Heap& to_heap, void* to, Heap& from_heap, const void* from, size_t bytes) {
  auto is_valid = [=, &to_heap, &from_heap] { return to_heap.has(to, bytes) && from_heap.has(from, bytes); };
  if (!is_valid()) return INVALID_VALUE;
  return queue(stream, [=] { return is_valid() ? (memcpy(to, from, bytes), SUCCESS) : ILLEGAL_ADDRESS; });
}

// Checks a launch, and copies its arguments.
Result prepare(const NodeParameters& parameters, Node& node) {
  const auto& [function, grid, cube, shared_bytes, arguments, extra] = parameters;
  const bool grid_fits = grid.x - 1 < INT32_MAX && grid.y - 1 < 65535 && grid.z - 1 < 65535;
  const bool cube_fits = cube.x - 1 < MAX_UNITS && cube.x % LANES == 0 && cube.y == 1 && cube.z == 1;
  if (!grid_fits || !cube_fits || shared_bytes > function->max_shared_bytes || extra) return INVALID_VALUE;
  node = {function->name, {function->entry, grid, cube.x, shared_bytes, {}}, {}};
  for (size_t nth = 0; const unsigned bytes = function->entry.parameter_bytes[nth]; nth++) {
    memcpy(node.launch.arguments.emplace_back((bytes + 7) / 8).data(), arguments[nth], bytes);
  }
  return SUCCESS;
}

Result execute(const Node& node, Stream* stream) {
  if (launches_until_lost-- == 0) return ECC_UNCORRECTABLE;
  if (node.exchange) {
    const char* fault = node.exchange();
    return fault ? (fault_message = fault, LAUNCH_FAILED) : SUCCESS;
  }
  std::vector<Bytes> allocations;
  for (const auto& words : node.launch.arguments) {
    for (const uint64_t word : words) allocations.push_back(device.around(reinterpret_cast<void*>(word)));
  }
  // Launches alternate irregularly between running forwards and backwards. The parity of the count's bits has no
  // period, so a kernel in a repeated list runs in both directions.
  const char* fault = run(node.launch, allocations, __builtin_parityl(stream->launches++));
  if (fault) fault_message = "in kernel " + node.kernel + ", " + fault;
  return fault ? LAUNCH_FAILED : SUCCESS;
}

// Queues a graph's node after those that it depends on. Later nodes run first wherever they may, which exposes a
// missing edge.
void queue_node(const std::shared_ptr<Graph>& graph, size_t at, std::vector<bool>& queued, Stream* stream) {
  if (queued[at]) return;
  queued[at] = true;
  for (size_t earlier : (*graph)[at].after) queue_node(graph, earlier, queued, stream);
  queue(stream, [=] { return execute((*graph)[at], stream); });
}

// Other ranks wait for an exchange, so it cannot be put off until this rank waits.
void start_exchanges(Stream* stream) { drain(stream, stream->done + stream->queue.size()); }

void* load_library(const Elf64_Ehdr* image) {
  char path[] = "/tmp/emulated-cubin-XXXXXX";
  const ssize_t bytes = image->e_shoff + image->e_shnum * image->e_shentsize;
  const int file = mkstemp(path);
  void* library = write(file, image, bytes) == bytes ? dlopen(path, RTLD_NOW) : nullptr;
  close(file);
  unlink(path);
  return library;
}

}  // namespace

const long emulator::FLAW = env_setting("EMULATED_CUDA_FLAW", 0);

bool emulator::queue_exchange(void* handle, Exchange exchange) {
  std::lock_guard guard(lock);
  if (!is_current) return false;
  auto* stream = static_cast<Stream*>(handle);
  Node node{{}, {}, {}, exchange};
  if (stream->capture) {
    for (size_t leaf : stream->leaves) node.after.push_back(leaf - 1);
    stream->capture->push_back(node);
    stream->leaves = {stream->capture->size()};
  } else {
    queue(stream, [=] { return execute(node, stream); });
    start_exchanges(stream);
  }
  return true;
}

bool emulator::is_device_memory(const void* start, size_t bytes) { return device.has(start, bytes); }

void emulator::wait_until(const std::function<bool()>& condition) {
  lock.unlock();
  while (!condition()) usleep(100);
  lock.lock();
}

extern "C" {

Result cuInit(unsigned) { return INIT_RESULT; }
Result cuDriverGetVersion(int* version) { return output(version, VERSION); }

Result cuGetErrorName(Result result, const char** name) {
#define NAME(each, number) if (result == each) return output(name, "CUDA_ERROR_" #each);
  RESULTS(NAME)
  return INVALID_VALUE;
}

Result cuGetErrorString(Result result, const char** text) {
  return output(text, result == LAUNCH_FAILED ? fault_message.c_str() : "an emulated failure");
}

Result cuDeviceGetCount(int* count) { return output(count, 1); }
Result cuDeviceGet(int* handle, int ordinal) { return ordinal == 0 ? output(handle, 0) : INVALID_VALUE; }
Result cuDeviceGetName(char* name, int bytes, int) {
  snprintf(name, bytes, FLAW ? "CUDA emulator with flaw %ld" : "CUDA emulator", FLAW);
  return SUCCESS;
}
Result cuDeviceTotalMem_v2(size_t* bytes, int) { return output(bytes, TOTAL_BYTES); }

Result cuDeviceGetAttribute(int* value, int which, int) {
  enum { MULTIPROCESSORS = 16, INTEGRATED = 18, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, SHARED_BYTES = 97 };
  enum { VIRTUAL_MEMORY = 102 };
  if (which == VIRTUAL_MEMORY) return output(value, HAS_VIRTUAL_MEMORY);
  if (which == MULTIPROCESSORS) return output(value, MULTIPROCESSOR_COUNT);
  if (which == SHARED_BYTES) return output(value, SHARED_LIMIT);
  if (which == CAPABILITY_MAJOR) return output(value, CAPABILITY / 10);
  if (which == CAPABILITY_MINOR) return output(value, CAPABILITY % 10);
  return which == INTEGRATED ? output(value, 0) : INVALID_VALUE;
}

Result cuDevicePrimaryCtxRetain(void** context, int) {
  std::lock_guard guard(lock);
  retains++;
  return output(context, &retains);
}

Result cuDevicePrimaryCtxRelease_v2(int) {
  std::lock_guard guard(lock);
  if (--retains == 0) sticky_error = SUCCESS;
  return SUCCESS;
}

Result cuCtxSetCurrent(void* context) { return output(&is_current, context == &retains); }

Result cuMemGetInfo_v2(size_t* free, size_t* total) {
  NEED_WORKING_CONTEXT;
  *total = TOTAL_BYTES;
  return output(free, free_bytes);
}

Result cuMemAlloc_v2(void** address, size_t bytes) {
  NEED_WORKING_CONTEXT;
  if (bytes == 0) return INVALID_VALUE;
  if (bytes > free_bytes) return OUT_OF_MEMORY;
  free_bytes -= bytes;
  return output(address, device.allocate(bytes));
}

Result cuMemFree_v2(void* address) {
  NEED_CONTEXT;
  free_bytes += device.at(address);
  device.erase(address);
  free(address);
  return SUCCESS;
}

Result cuMemGetAllocationGranularity(size_t* bytes, const void*, int) { return output(bytes, GRANULARITY); }

Result cuMemAddressReserve(void** start, size_t bytes, size_t, void*, unsigned long long) {
  NEED_WORKING_CONTEXT;
  if (!HAS_VIRTUAL_MEMORY || bytes % GRANULARITY != 0) return INVALID_VALUE;
  *start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*start == MAP_FAILED) return OUT_OF_MEMORY;
  reserved.emplace(*start, bytes);
  return SUCCESS;
}

Result cuMemAddressFree(void* start, size_t bytes) {
  NEED_CONTEXT;
  if (reserved.at(start) != bytes || mappings.contains(start)) return INVALID_VALUE;
  reserved.erase(start);
  munmap(start, bytes);
  return SUCCESS;
}

Result cuMemCreate(std::shared_ptr<Physical>** handle, size_t bytes, const int* properties, unsigned long long) {
  NEED_WORKING_CONTEXT;
  // The type is pinned, it is not shared, and it lies on the device with the ordinal 0.
  const int on_this_device[] = {1, 0, 1, 0};
  if (bytes % GRANULARITY != 0 || memcmp(properties, on_this_device, sizeof on_this_device) != 0) return INVALID_VALUE;
  if (bytes > free_bytes) return OUT_OF_MEMORY;
  free_bytes -= bytes;
  return output(handle, new std::shared_ptr<Physical>(new Physical{bytes}));
}

Result cuMemRelease(std::shared_ptr<Physical>* handle) {
  NEED_CONTEXT;
  return destroy(handle);
}

Result cuMemMap(void* address, size_t bytes, size_t offset, std::shared_ptr<Physical>* handle, unsigned long long) {
  NEED_WORKING_CONTEXT;
  if (!reserved.has(address, bytes) || offset != 0 || bytes != (*handle)->bytes) return INVALID_VALUE;
  return mappings.emplace(address, *handle).second ? SUCCESS : INVALID_VALUE;
}

// Only a mapping that directly follows the accessible front of its range is emulated.
Result cuMemSetAccess(std::byte* address, size_t bytes, const int* access, size_t count) {
  NEED_WORKING_CONTEXT;
  const int read_and_write_here[] = {1, 0, 3};
  if (count != 1 || memcmp(access, read_and_write_here, sizeof read_and_write_here) != 0) return INVALID_VALUE;
  const std::byte* start = reserved.around(address).data();
  if (!mappings.contains(address) || start + device[start] != address) return INVALID_VALUE;
  mprotect(address, bytes, PROT_READ | PROT_WRITE);
  memset(address, 0xa5, bytes);
  return output(&device[start], device[start] + bytes);
}

Result cuMemUnmap(void* address, size_t bytes) {
  NEED_CONTEXT;
  if (mappings.at(address)->bytes != bytes) return INVALID_VALUE;
  mappings.erase(address);
  device.erase(address);
  mprotect(address, bytes, PROT_NONE);
  return SUCCESS;
}

Result cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  NEED_WORKING_CONTEXT;
  return output(address, pinned.allocate(bytes));
}

Result cuMemFreeHost(void* address) {
  NEED_CONTEXT;
  pinned.erase(address);
  free(address);
  return SUCCESS;
}

Result cuMemHostRegister_v2(void* address, size_t bytes, unsigned) {
  NEED_WORKING_CONTEXT;
  if (bytes > MAX_REGISTERED_BYTES) return OUT_OF_MEMORY;
  return bytes > 0 && pinned.emplace(address, bytes).second ? SUCCESS : INVALID_VALUE;
}

Result cuMemHostUnregister(void* address) {
  NEED_CONTEXT;
  return pinned.erase(address) ? SUCCESS : INVALID_VALUE;
}

Result cuMemsetD8Async(void* to, unsigned char value, size_t bytes, Stream* stream) {
  NEED_WORKING_CONTEXT;
  return queue(stream, [=] { return device.has(to, bytes) ? (memset(to, value, bytes), SUCCESS) : ILLEGAL_ADDRESS; });
}

Result cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  NEED_WORKING_CONTEXT;
  return queue_copy(stream, device, to, pinned, from, bytes);
}

Result cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  NEED_WORKING_CONTEXT;
  return queue_copy(stream, pinned, to, device, from, bytes);
}

Result cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  NEED_WORKING_CONTEXT;
  return queue_copy(stream, device, to, device, from, bytes);
}

Result cuStreamCreate(Stream** stream, unsigned) {
  NEED_WORKING_CONTEXT;
  return output(stream, new Stream);
}

Result cuStreamSynchronize(Stream* stream) {
  NEED_WORKING_CONTEXT;
  return drain(stream, stream->done + stream->queue.size());
}

Result cuEventCreate(Event** event, unsigned) {
  NEED_WORKING_CONTEXT;
  return output(event, new Event);
}

Result cuEventRecord(Event* event, Stream* stream) {
  NEED_WORKING_CONTEXT;
  return output(event, Event{stream, stream->done + stream->queue.size()});
}

Result cuEventSynchronize(Event* event) {
  NEED_WORKING_CONTEXT;
  return event->stream ? drain(event->stream, event->after) : SUCCESS;
}

// It waits for what the event stands for now, whatever becomes of the event.
Result cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  NEED_WORKING_CONTEXT;
  return queue(stream, [awaited = *event] { return awaited.stream ? drain(awaited.stream, awaited.after) : SUCCESS; });
}

Result cuModuleLoadDataEx(Module** module, const Elf64_Ehdr* image, unsigned count, int* options, void** values) {
  NEED_WORKING_CONTEXT;
  enum { ERROR_LOG = 5, ERROR_LOG_BYTES = 6 };
  if (count != 2 || options[0] != ERROR_LOG || options[1] != ERROR_LOG_BYTES) return INVALID_VALUE;
  if (memcmp(image, ELFMAG, SELFMAG) != 0) return INVALID_IMAGE;
  const bool is_real = image->e_machine == EM_CUDA;
  if (void* library = is_real ? nullptr : load_library(image)) return output(module, new Module{library, {}});
  const char* log = is_real ? "it is machine code for a real GPU" : dlerror();
  snprintf(static_cast<char*>(values[0]), uintptr_t(values[1]), "%s", log ? log : "it cannot be saved");
  return is_real ? NO_BINARY_FOR_GPU : INVALID_IMAGE;
}

Result cuModuleGetFunction(Function** function, Module* module, const char* name) {
  NEED_WORKING_CONTEXT;
  const auto* entry = static_cast<const Entry*>(dlsym(module->library, "emulated_entry"));
  if (!entry || strcmp(entry->name, name) != 0) return NOT_FOUND;
  if (entry->capability != CAPABILITY) return NO_BINARY_FOR_GPU;
  return output(function, &module->functions.emplace_back(Function{name, *entry}));
}

Result cuFuncSetAttribute(Function* function, int which, int value) {
  enum { MAX_DYNAMIC_SHARED_BYTES = 8 };
  if (which != MAX_DYNAMIC_SHARED_BYTES || size_t(value) > SHARED_LIMIT) return INVALID_VALUE;
  return output(&function->max_shared_bytes, value);
}

Result cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned units_x, unsigned units_y,
                      unsigned units_z, unsigned shared_bytes, Stream* stream, void** arguments, void** extra) {
  NEED_WORKING_CONTEXT;
  Node node;
  const Index grid = {x, y, z}, cube = {units_x, units_y, units_z};
  const Result refusal = prepare({function, grid, cube, shared_bytes, arguments, extra}, node);
  return refusal ? refusal : queue(stream, [=] { return execute(node, stream); });
}

Result cuGraphCreate(Graph** graph, unsigned) { return output(graph, new Graph); }

// A node's handle is its index plus one.
Result cuGraphAddKernelNode_v2(size_t* handle, Graph* graph, const size_t* after, size_t count,
                               NodeParameters* parameters) {
  NEED_WORKING_CONTEXT;
  Node node;
  if (const Result refusal = prepare(*parameters, node)) return refusal;
  for (size_t earlier : std::span(after, count)) node.after.push_back(earlier - 1);
  graph->push_back(node);
  return output(handle, graph->size());
}

// The only kind of edge that is emulated is that of programmatic dependent launch.
Result cuGraphAddDependencies_v2(Graph* graph, const size_t* from, const size_t* to, const char* edge, size_t count) {
  if (count != 1 || memcmp(edge, "\1\0\1\0\0\0\0", 8) != 0 || CAPABILITY < 90) return INVALID_VALUE;
  Node& node = graph->at(*to - 1);
  node.after.push_back(*from - 1);
  return output(&node.launch.starts_early, true);
}

Result cuGraphInstantiateWithFlags(std::shared_ptr<Graph>** executable, Graph* graph, unsigned long long) {
  NEED_WORKING_CONTEXT;
  return output(executable, new std::shared_ptr<Graph>(new Graph(*graph)));
}

Result cuGraphUpload(std::shared_ptr<Graph>*, Stream*) { return SUCCESS; }

Result cuGraphLaunch(std::shared_ptr<Graph>* executable, Stream* stream) {
  NEED_WORKING_CONTEXT;
  std::vector<bool> queued((*executable)->size());
  for (size_t at = queued.size(); at-- > 0;) queue_node(*executable, at, queued, stream);
  if (std::ranges::any_of(**executable, [](const Node& node) { return bool(node.exchange); })) start_exchanges(stream);
  return SUCCESS;
}

Result cuStreamBeginCapture_v2(Stream* stream, int) {
  NEED_WORKING_CONTEXT;
  return stream->capture ? INVALID_VALUE : output(&stream->capture, new Graph);
}

Result cuStreamGetCaptureInfo_v3(Stream* stream, int* status, uint64_t*, Graph** graph, const size_t** leaves,
                                 const void**, size_t* count) {
  *status = stream->capture != nullptr;
  *graph = stream->capture;
  *leaves = stream->leaves.data();
  return output(count, stream->leaves.size());
}

// Only the replacing of the dependencies is emulated.
Result cuStreamUpdateCaptureDependencies_v2(Stream* stream, size_t* nodes, const void* edges, size_t count, unsigned flags) {
  if (!stream->capture || edges || flags != 1) return INVALID_VALUE;
  return output(&stream->leaves, std::vector(nodes, nodes + count));
}

Result cuStreamEndCapture(Stream* stream, Graph** graph) {
  stream->leaves.clear();
  return stream->capture ? output(graph, std::exchange(stream->capture, nullptr)) : INVALID_VALUE;
}

Result cuStreamDestroy_v2(Stream* stream) { return destroy(stream); }
Result cuEventDestroy_v2(Event* event) { return destroy(event); }
Result cuModuleUnload(Module* module) { return dlclose(module->library), destroy(module); }
Result cuGraphDestroy(Graph* graph) { return destroy(graph); }
Result cuGraphExecDestroy(std::shared_ptr<Graph>* executable) { return destroy(executable); }
}
