// What the emulated NCCL needs of the emulated driver.
#pragma once

#include <cstddef>
#include <functional>

namespace emulator {

// Copies between ranks, as work of a stream. It returns null, or what went wrong.
using Exchange = std::function<const char*()>;

// Adds an exchange to a stream, or to the graph that the stream is being captured into. Returns whether it was taken.
bool queue_exchange(void* stream, Exchange exchange);

// These two are for a running exchange. While it waits, other threads may use the GPU.
bool is_device_memory(const void* start, size_t bytes);
void wait_until(const std::function<bool()>& condition);

}  // namespace emulator
