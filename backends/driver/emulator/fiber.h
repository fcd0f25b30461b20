// A fiber: a stack that can be paused and resumed. Each emulated unit (thread) runs on one.
#pragma once

#include <ucontext.h>

#include <cstddef>
#include <span>

namespace emulator {

#ifdef __x86_64__

// Lanes pause at the same call, so the processor predicts the `ret`, and a switch takes a few nanoseconds.
class Fiber {
  void* stack_pointer;

  [[gnu::naked, gnu::noipa]] static void exchange(void** /* save */, void* /* load */) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
  }

 public:
  // `body` must not return. The end of the stack is aligned to 16 bytes.
  void prepare(std::span<std::byte> stack, void (*body)()) {
    constexpr int SAVED_REGISTERS = 6;
    auto* return_address = reinterpret_cast<void (**)()>(stack.data() + stack.size()) - 2;
    *return_address = body;
    stack_pointer = return_address - SAVED_REGISTERS;
  }

  void switch_to(Fiber& next) { exchange(&stack_pointer, next.stack_pointer); }
};

#else

// The portable fallback, in which each switch makes a system call.
class Fiber {
  ucontext_t context;

 public:
  void prepare(std::span<std::byte> stack, void (*body)()) {
    getcontext(&context);
    context.uc_stack = {.ss_sp = stack.data(), .ss_flags = 0, .ss_size = stack.size()};
    makecontext(&context, body, 0);
  }

  void switch_to(Fiber& next) { swapcontext(&context, &next.context); }
};

#endif

}  // namespace emulator
