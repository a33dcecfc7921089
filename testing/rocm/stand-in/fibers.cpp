// Runs a grid with one fiber for each thread. A wave runs alone until it reaches a barrier, and a
// lane until it reaches a shuffle, so that code which lacks a barrier reads stale or poisoned data.
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "library.h"

// Leaves the stack pointer in `from`, and continues the fiber whose stack pointer is `to`. It ends
// in a jump because the processor would mispredict a return every time.
extern "C" void switch_fiber(void** from, void* to);
asm(R"(
    .text
switch_fiber:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
)");

namespace stand_in {
namespace {

constexpr size_t PAGE = 4096, STACK_BYTES = 256 << 10, MAX_SHARED_BYTES = 64 << 10;
constexpr int SAVED_REGISTERS = 6;

enum class Stop { Shuffle, Barrier, End };

struct Fiber {
    void* stack_pointer;
    Stop stop;
    unsigned offered, source_lane, received;
};

Fiber fibers[THREADS];
Fiber* running;
void* scheduler;
const Entry* kernel;
const void* kernel_arguments;
void* shared_memory;
size_t shared_bytes;

void pause(Stop stop) {
    running->stop = stop;
    switch_fiber(&running->stack_pointer, scheduler);
}

void fiber_main() {
    for (;;) {
        kernel->run(kernel_arguments);
        pause(Stop::End);
    }
}

// Fibers last for the whole process, each above a page that stops it from overflowing.
void create_fibers() {
    for (unsigned thread = 0; thread < THREADS; thread++) {
        void* stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (stack == MAP_FAILED || mprotect(stack, PAGE, PROT_NONE)) violation("no memory for a stack");
        // Staggered, or the tops of all stacks would compete for one set of the cache.
        void** top = (void**)((char*)stack + STACK_BYTES - thread * 320);
        top[-2] = (void*)fiber_main;
        fibers[thread].stack_pointer = top - 2 - SAVED_REGISTERS;
    }
}

unsigned read_lane(unsigned lane, unsigned own_value) {
    if (lane >= kernel->wave) violation("a shuffle reads beyond its wave");
    running->offered = own_value;
    running->source_lane = lane;
    pause(Stop::Shuffle);
    return running->received;
}

void* shared(unsigned long bytes, unsigned long alignment) {
    if (!shared_memory) {
        if (bytes > MAX_SHARED_BYTES) violation("too much shared memory");
        if (posix_memalign(&shared_memory, std::max(alignment, 8ul), bytes)) violation("no memory");
        memset(shared_memory, POISON, shared_bytes = bytes);
    }
    if (bytes != shared_bytes) violation("a kernel declares shared memory twice");
    return shared_memory;
}

// The order in which blocks, waves or lanes take their turns.
std::vector<unsigned> schedule(unsigned count) {
    static const std::string name = setting("STAND_IN_HIP_SCHEDULE", "shuffled");
    static std::minstd_rand random;
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    if (name == "backward") {
        std::reverse(order.begin(), order.end());
    } else if (name == "shuffled") {
        std::shuffle(order.begin(), order.end(), random);
    } else if (name != "forward") {
        violation("unknown schedule " + name);
    }
    return order;
}

Stop run_wave(Fiber* wave, const std::vector<unsigned>& lanes) {
    for (;;) {
        for (unsigned lane : lanes) {
            running = wave + lane;
            kernel->machine->thread = running - fibers;
            switch_fiber(&scheduler, running->stack_pointer);
        }
        for (unsigned lane = 0; lane < kernel->wave; lane++) {
            if (wave[lane].stop != wave->stop) violation("some lanes miss a shuffle or a barrier");
            if (wave->stop == Stop::Shuffle) wave[lane].received = wave[wave[lane].source_lane].offered;
        }
        if (wave->stop != Stop::Shuffle) return wave->stop;
    }
}

void run_block(const std::vector<unsigned>& lanes) {
    const auto waves = schedule(THREADS / kernel->wave);
    for (size_t ended = 0; ended < waves.size();) {
        for (unsigned wave : waves) ended += run_wave(fibers + wave * kernel->wave, lanes) == Stop::End;
        if (ended != 0 && ended != waves.size()) violation("some waves miss a barrier");
    }
}

}  // namespace

void run_grid(const Entry& entry, unsigned blocks, const void* arguments) {
    if (!kernel) create_fibers();
    kernel = &entry;
    kernel_arguments = arguments;
    *entry.machine = {0, 0, blocks * THREADS, [] { pause(Stop::Barrier); }, read_lane, shared};
    const auto lanes = schedule(entry.wave);
    for (unsigned block : schedule(blocks)) {
        entry.machine->block = block;
        if (shared_memory) memset(shared_memory, POISON, shared_bytes);
        run_block(lanes);
    }
    free(shared_memory);
    shared_memory = nullptr;
}

}  // namespace stand_in
