// Allocations. Each is poisoned, ends within 64 bytes of a guard page, and has canaries beside it.
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "stand_in.h"

namespace {

constexpr size_t PAGE = 4096, GUARD = 16 * PAGE, ALIGNMENT = 64;
// A larger allocation is poisoned only at its ends, so that it needs no real memory.
constexpr size_t POISONED = 64 << 20;
// Poison is a NaN in every float type.
constexpr uint8_t POISON = 0xff, CANARY = 0xc5;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

struct Allocation : Child {
    using Child::Child;
    Place place;
    uint8_t *mapping, *start;
    size_t mapped, bytes;

    uint8_t* back_guard() const { return mapping + mapped - GUARD; }

    void protect() const {
        mprotect(mapping, GUARD, PROT_NONE);
        mprotect(back_guard(), GUARD, PROT_NONE);
        std::fill(mapping + GUARD, start, CANARY);
        std::fill(start + bytes, back_guard(), CANARY);
    }

    bool canaries_live() const {
        auto lives = [](uint8_t byte) { return byte == CANARY; };
        return std::all_of(start - ALIGNMENT, start, lives) &&
               std::all_of(start + bytes, back_guard(), lives);
    }
};

// By the start of the mapping. Never destroyed, because contexts may be gone by then.
auto& allocations = *new std::map<const uint8_t*, Allocation>;
std::atomic<bool> guard_touched;

const Allocation* around(const void* address) {
    auto after = allocations.upper_bound(static_cast<const uint8_t*>(address));
    if (after == allocations.begin()) return nullptr;
    const Allocation& found = std::prev(after)->second;
    return address < found.mapping + found.mapped ? &found : nullptr;
}

// Lets the kernel finish, so that the fault can be reported. A wilder access ends the process.
void on_fault(int number, siginfo_t* fault, void*) {
    if (!around(fault->si_addr)) return void(signal(number, SIG_DFL));
    guard_touched = true;
    mprotect((void*)(uintptr_t(fault->si_addr) / PAGE * PAGE), PAGE, PROT_READ | PROT_WRITE);
}

ze_result_t allocate(ze_context_handle_t context, const ze_device_mem_alloc_desc_t* desc,
                     size_t bytes, size_t alignment, Place place, void** result) {
    REQUIRE(alignment <= ALIGNMENT, UNSUPPORTED_ALIGNMENT, "an alignment is above 64");
    auto* relaxed = static_cast<const ze_relaxed_allocation_limits_exp_desc_t*>(desc->pNext);
    bool unlimited = relaxed &&
                     relaxed->stype == ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC &&
                     relaxed->flags == ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE;
    REQUIRE(bytes <= ALLOCATION_LIMIT || unlimited, UNSUPPORTED_SIZE, "the limit was not relaxed");
    if (bytes > MEMORY_BYTES) return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;

    size_t mapped = round_up(bytes + 2 * ALIGNMENT, PAGE) + 2 * GUARD;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    auto* mapping = (uint8_t*)mmap(nullptr, mapped, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (mapping == MAP_FAILED) return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    Allocation& made = allocations.try_emplace(mapping, context).first->second;
    made.place = place, made.mapping = mapping, made.mapped = mapped, made.bytes = bytes;
    made.start = made.back_guard() - round_up(bytes, ALIGNMENT);
    made.protect();
    size_t poisoned = std::min(bytes, POISONED);
    std::memset(made.start, POISON, poisoned);
    std::memset(made.start + bytes - poisoned, POISON, poisoned);
    *result = made.start;
    return ZE_RESULT_SUCCESS;
}

}  // namespace

Place place_of(const void* address, size_t bytes) {
    const Allocation* found = around(address);
    if (!found) return Place::Host;
    auto* first = static_cast<const uint8_t*>(address);
    bool inside = first >= found->start && first + bytes <= found->start + found->bytes;
    return inside ? found->place : Place::AcrossAnEdge;
}

bool within_bounds(const std::function<void()>& kernel) {
    struct sigaction ours = {}, previous;
    ours.sa_sigaction = on_fault;
    ours.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &ours, &previous);
    kernel();
    sigaction(SIGSEGV, &previous, nullptr);

    bool within = !guard_touched.exchange(false);
    for (auto& entry : allocations) within &= entry.second.canaries_live();
    if (!within) {
        for (auto& entry : allocations) entry.second.protect();
    }
    return within;
}

TABLE(Mem, mem) {
    table.pfnAllocDevice = [](auto context, auto* desc, size_t bytes, size_t alignment,
                              ze_device_handle_t, void** result) {
        ENTER(zeMemAllocDevice);
        return allocate(context, desc, bytes, alignment, Place::Device, result);
    };
    table.pfnAllocShared = [](auto context, auto* desc, const ze_host_mem_alloc_desc_t*,
                              size_t bytes, size_t alignment, ze_device_handle_t, void** result) {
        ENTER(zeMemAllocShared);
        return allocate(context, desc, bytes, alignment, Place::Shared, result);
    };
    table.pfnFreeExt = [](ze_context_handle_t context, auto* desc, void* address) {
        ENTER(zeMemFreeExt);
        const Allocation* found = around(address);
        REQUIRE(found && found->start == address && found->context == context, INVALID_ARGUMENT,
                "a freed address is not an allocation of its context");
        REQUIRE(desc->freePolicy == ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_BLOCKING_FREE,
                INVALID_ENUMERATION, "a free does not wait for the work that may use the memory");
        ze_result_t drained = drain_every_list();
        uint8_t* mapping = found->mapping;
        munmap(mapping, found->mapped);
        allocations.erase(mapping);
        return drained;
    };
}
