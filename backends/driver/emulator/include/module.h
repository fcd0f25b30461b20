// Every module begins with this file, and ends by exporting its kernel.
#pragma once

#include "builtins.h"

namespace emulator {

template <unsigned...>
struct Indices {};

template <auto kernel, class... Parameter, unsigned... nth>
[[gnu::no_sanitize("thread")]] void call_with_arguments(void (*)(Parameter...), Indices<nth...>) {
  kernel(*static_cast<const Parameter*>(argument(nth))...);
}

template <class... Parameter>
constexpr unsigned PARAMETER_BYTES[] = {sizeof(Parameter)..., 0};

template <auto kernel, class... Parameter>
constexpr Entry entry_of(void (*)(Parameter...)) {
  const auto call = [] { call_with_arguments<kernel>(kernel, Indices<__integer_pack(sizeof...(Parameter))...>()); };
  return {UNNAMED_KERNEL, call, PARAMETER_BYTES<Parameter...>, EMULATED_CAPABILITY, __ehdr_start, _end};
}

}  // namespace emulator

#define EXPORT_KERNEL(name) extern "C" const emulator::Entry emulated_entry = emulator::entry_of<name>(name);
