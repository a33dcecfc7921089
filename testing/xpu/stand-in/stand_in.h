// A Level Zero driver with one device, which runs SPIR-V on Intel's OpenCL CPU runtime.
// It sits behind the real loader, and refuses or punishes what a GPU might let pass by luck.
#pragma once

#include <level_zero/ze_ddi.h>

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>

// The allocations above this need the extension for relaxed limits, as on Arc cards.
constexpr uint64_t ALLOCATION_LIMIT = (4ull << 30) - 8192;
constexpr uint64_t MEMORY_BYTES = 16ull << 30;
constexpr uint64_t TICKS_PER_SECOND = 19'200'000;
constexpr uint32_t TIMESTAMP_BITS = 36;
// Group 0 only copies, which catches a host that does not look.
constexpr uint32_t COMPUTE_GROUP = 1;

// control.cpp
extern std::mutex state_lock;
// Counts a call, and gives the error that a test has injected for it.
ze_result_t enter(const char* call);
void count(const std::string& name, int64_t amount);
// Prints a misuse, counts it and gives `result`.
ze_result_t refuse(ze_result_t result, const std::string& reason);

// Starts every entry point. No two run at once.
#define ENTER(call)                            \
    std::lock_guard<std::mutex> held(state_lock); \
    if (ze_result_t injected = enter(#call)) return injected

#define REQUIRE(condition, error, reason) \
    if (!(condition)) return refuse(ZE_RESULT_ERROR_##error, reason)

// Something that a context must outlive.
struct Child {
    explicit Child(ze_context_handle_t context);
    ~Child();
    Child(const Child&) = delete;
    ze_context_handle_t context;
};

// memory.cpp
enum class Place { Host, Device, Shared, AcrossAnEdge };
Place place_of(const void* start, size_t bytes);
// Runs a kernel, and says whether it stayed within the allocations.
bool within_bounds(const std::function<void()>& kernel);

// lists.cpp
using Work = std::function<ze_result_t()>;
// Keeps `work` until something waits for it.
ze_result_t defer(ze_command_list_handle_t list, ze_event_handle_t signal, uint32_t waits,
                  Work work);
ze_context_handle_t context_of(ze_command_list_handle_t list);
ze_result_t drain_every_list();

// kernels.cpp
ze_result_t append_launch(ze_command_list_handle_t, ze_kernel_handle_t, const ze_group_count_t*,
                          ze_event_handle_t, uint32_t, ze_event_handle_t*);

// Defines the function through which the loader gets one table of entry points.
#define TABLE(Name, name) \
    static void fill(ze_##name##_dditable_t& table); \
    ze_result_t zeGet##Name##ProcAddrTable(ze_api_version_t, ze_##name##_dditable_t* table) { \
        fill(*table); \
        return ZE_RESULT_SUCCESS; \
    } \
    static void fill(ze_##name##_dditable_t& table)
