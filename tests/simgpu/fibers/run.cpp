// run MEMORY: runs aotload's own kernels on the devices' memory, which is in the file MEMORY.
//
// Each line of stdin is a launch, and is answered with a line: `done`, or `assert` and its message.
// A launch is the kernel's name, the grid, the block, and the address at which the memory starts;
// then the count of the argument's words, and those; then the count of the allocations that they
// point into, and the start and the length of each.
//
// A warp runs until its next barrier before another starts, and both warps and lanes take their
// turns in a seeded random order. So a missing barrier gives wrong results.

#include <dlfcn.h>
#include <fcntl.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "cuda.h"

Index threadIdx, blockIdx, blockDim, gridDim;

// Saves the registers that a call must keep, and the stack in `*from`. Goes on in the stack `to`.
extern "C" void switch_stack(void** from, void* to);
asm(R"(.pushsection .text
switch_stack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
.popsection)");

namespace {

constexpr size_t STACK_BYTES = 64 << 10, MOST_THREADS = 1024;
// Less than half of the simulator's gap between allocations.
constexpr size_t GUARD_BYTES = 16 << 10;

// It is passed on the stack, so a kernel that takes a shorter struct reads the start of it.
struct Argument {
  unsigned long words[128];
};

enum Stop { BARRIER, SHUFFLE, ENDED };

struct Thread {
  void* stack;
  Stop stop;
  float offered, shuffled;
  int flipped_bits;
};

void (*kernel)(Argument);
Argument argument;
Thread threads[MOST_THREADS];
char* stacks;
void* scheduler;
bool has_voted, vote;
std::mt19937 randomness(1);

void stop_at(Stop stop) {
  threads[threadIdx.x].stop = stop;
  switch_stack(&threads[threadIdx.x].stack, scheduler);
}

void run_thread() {
  kernel(argument);
  stop_at(ENDED);
}

void require(bool holds, const char* otherwise) {
  if (holds) return;
  std::cout << otherwise << std::endl;
  _exit(1);
}

std::vector<unsigned> in_random_order(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), randomness);
  return order;
}

// Until its next barrier, or its end.
Stop run_warp(unsigned first) {
  Thread* lanes = threads + first;
  for (auto order = in_random_order(32);;) {
    for (unsigned lane : order) {
      threadIdx.x = first + lane;
      switch_stack(&scheduler, lanes[lane].stack);
    }
    for (unsigned lane : order) require(lanes[lane].stop == lanes[0].stop, "some lanes diverge");
    if (lanes[0].stop != SHUFFLE) return lanes[0].stop;
    for (unsigned lane : order) {
      lanes[lane].shuffled = lanes[lane ^ lanes[lane].flipped_bits].offered;
    }
  }
}

void run_block() {
  for (unsigned at = 0; at < blockDim.x; at++) {
    // As `switch_stack` leaves one: six registers, and where to go on.
    void** stack = (void**)(stacks + (at + 1) * STACK_BYTES - at % 64 * 64) - 8;
    stack[6] = (void*)run_thread;
    threads[at].stack = stack;
  }
  for (unsigned ended = 0; ended == 0; vote = has_voted, has_voted = false) {
    for (unsigned warp : in_random_order(blockDim.x / 32)) ended += run_warp(32 * warp) == ENDED;
    require(ended == 0 || ended == blockDim.x / 32, "some warps never reach a barrier");
  }
}

}  // namespace

// The sanitizer's own report goes to stderr.
extern "C" void __asan_on_error() {
  std::cout << "AddressSanitizer has found an error" << std::endl;
}

void fail_assert(const char* condition) {
  require(false, ("assert " + std::string(condition)).c_str());
}

int __syncthreads_or(int predicate) {
  has_voted |= predicate != 0;
  stop_at(BARRIER);
  return vote;
}

float __shfl_xor_sync(unsigned lanes, float value, int flipped_bits) {
  require(lanes == ~0u, "a shuffle leaves out some lanes");
  Thread& own = threads[threadIdx.x];
  own.offered = value, own.flipped_bits = flipped_bits;
  stop_at(SHUFFLE);
  return own.shuffled;
}

int main(int, char** arguments) {
  const int file = open(arguments[1], O_RDWR), access = PROT_READ | PROT_WRITE;
  const size_t memory_len = lseek(file, 0, SEEK_END);
  char* memory = (char*)mmap(nullptr, memory_len, access, MAP_SHARED | MAP_NORESERVE, file, 0);
  stacks = (char*)mmap(nullptr, MOST_THREADS * STACK_BYTES, access, MAP_PRIVATE | MAP_ANON, -1, 0);
  require(memory != MAP_FAILED && stacks != MAP_FAILED, "the memory cannot be mapped");

  std::string name;
  size_t memory_start, count;
  while (std::cin >> name >> gridDim.x >> gridDim.y >> blockDim.x >> memory_start) {
    kernel = (void (*)(Argument))dlsym(RTLD_DEFAULT, name.c_str());
    std::cin >> count;
    require(kernel && count <= std::size(argument.words) && blockDim.x % 32 == 0, "no such launch");
    for (unsigned long* word = argument.words; word < argument.words + count; word++) {
      std::cin >> *word;
      if (*word - memory_start < memory_len) *word += (size_t)memory - memory_start;
    }
    std::cin >> count;
    for (size_t start, len; count-- > 0 && std::cin >> start >> len;) {
      [[maybe_unused]] char* first = memory + (start - memory_start);
      ASAN_POISON_MEMORY_REGION(first - GUARD_BYTES, GUARD_BYTES);
      ASAN_POISON_MEMORY_REGION(first + len, GUARD_BYTES);
    }
    for (unsigned block : in_random_order(gridDim.x * gridDim.y)) {
      blockIdx = {block % gridDim.x, block / gridDim.x};
      run_block();
    }
    std::cout << "done" << std::endl;
  }
}
