// Stands in for NCCL's sends and receives. Ranks may be threads or processes, and may all use the one GPU. A message
// is a file in a folder that the communicator's id names.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "peers.h"

namespace {

using namespace emulator;

enum Result { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5 };
constexpr int UINT8 = 1;

struct UniqueId {
  char folder[128];
};

struct Communicator {
  std::filesystem::path folder;
  int rank;
  // The number of messages so far, to each rank and from each.
  std::vector<size_t> sent, received;
  std::atomic<bool> is_aborted = false;

  std::filesystem::path message(int from, int to, size_t number) const {
    return folder / (std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number));
  }
};
using Handle = std::shared_ptr<Communicator>;

struct Copy {
  Handle communicator;
  bool is_send;
  char* address;
  size_t bytes;
  int peer;
};

thread_local bool is_in_group = false;
thread_local std::vector<Copy> group;
thread_local void* group_stream;

void send(const Copy& copy) {
  Communicator& own = *copy.communicator;
  const auto path = own.message(own.rank, copy.peer, own.sent[copy.peer]++);
  const std::string unfinished = path.string() + ".part";
  std::ofstream(unfinished, std::ios::binary).write(copy.address, copy.bytes);
  rename(unfinished.c_str(), path.c_str());
}

// As NCCL's kernels do, it waits for ever unless it is aborted, and then leaves the memory as it was.
const char* receive(const Copy& copy) {
  Communicator& own = *copy.communicator;
  const auto path = own.message(copy.peer, own.rank, own.received[copy.peer]++);
  wait_until([&] { return own.is_aborted || exists(path); });
  if (own.is_aborted) return nullptr;
  if (file_size(path) != copy.bytes) return "a receive is not as long as its send";
  std::ifstream(path, std::ios::binary).read(copy.address, copy.bytes);
  remove(path);
  return nullptr;
}

const char* run(const std::vector<Copy>& copies) {
  for (const Copy& copy : copies) {
    if (!is_device_memory(copy.address, copy.bytes)) return "a copy between ranks lies outside device memory";
    auto overlaps = [&](const Copy& other) {
      return &other != &copy && other.address < copy.address + copy.bytes && copy.address < other.address + other.bytes;
    };
    if (!copy.is_send && std::ranges::any_of(copies, overlaps)) return "a receive overlaps another copy of its group";
    if (copy.is_send) send(copy);
  }
  for (const Copy& copy : copies) {
    if (const char* fault = copy.is_send ? nullptr : receive(copy)) return fault;
  }
  return nullptr;
}

// Outside a group, two ranks that both send first would wait for each other.
Result add(bool is_send, void* address, size_t count, int type, int peer, Handle* handle, void* stream) {
  const Communicator& own = **handle;
  if (type != UINT8 || peer == own.rank || size_t(peer) >= own.sent.size()) return INVALID_ARGUMENT;
  if (!is_in_group || (!group.empty() && stream != group_stream)) return INVALID_USAGE;
  group.push_back({*handle, is_send, static_cast<char*>(address), count, peer});
  group_stream = stream;
  return SUCCESS;
}

}  // namespace

extern "C" {

Result ncclGetVersion(int* version) { return *version = 22'700, SUCCESS; }
const char* ncclGetErrorString(Result) { return "an emulated failure of NCCL"; }

Result ncclGetUniqueId(UniqueId* id) {
  strcpy(id->folder, "/tmp/emulated-nccl-XXXXXX");
  return mkdtemp(id->folder) ? SUCCESS : SYSTEM_ERROR;
}

Result ncclCommInitRank(Handle** handle, int ranks, UniqueId id, int rank) {
  if (rank >= ranks || !std::filesystem::is_directory(id.folder)) return INVALID_ARGUMENT;
  *handle = new Handle(new Communicator{id.folder, rank, std::vector<size_t>(ranks), std::vector<size_t>(ranks)});
  return SUCCESS;
}

Result ncclCommAbort(Handle* handle) {
  (*handle)->is_aborted = true;
  // It is empty unless a rank has failed.
  if ((*handle)->rank == 0) rmdir((*handle)->folder.c_str());
  delete handle;
  return SUCCESS;
}

Result ncclGroupStart() { return std::exchange(is_in_group, true) ? INVALID_USAGE : SUCCESS; }

Result ncclGroupEnd() {
  if (!std::exchange(is_in_group, false)) return INVALID_USAGE;
  if (group.empty()) return SUCCESS;
  return queue_exchange(group_stream, [copies = std::exchange(group, {})] { return run(copies); }) ? SUCCESS : INVALID_USAGE;
}

Result ncclSend(void* from, size_t count, int type, int peer, Handle* handle, void* stream) {
  return add(true, from, count, type, peer, handle, stream);
}

Result ncclRecv(void* to, size_t count, int type, int peer, Handle* handle, void* stream) {
  return add(false, to, count, type, peer, handle, stream);
}
}
