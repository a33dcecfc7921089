// Immediate command lists and events. Nothing runs until the host waits for it, and the commands
// between two barriers then run backwards.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <optional>
#include <set>
#include <vector>

#include "stand_in.h"

struct _ze_event_pool_handle_t : Child {
    using Child::Child;
    int events = 0;
};

struct _ze_event_handle_t {
    ze_event_pool_handle_t pool;
    bool signalled = false;
    ze_command_list_handle_t pending_on = nullptr;
};

struct Command {
    // Empty for a barrier.
    Work work;
    ze_event_handle_t signal;
};

struct _ze_command_list_handle_t : Child {
    using Child::Child;
    std::vector<Command> pending;
    std::optional<std::chrono::steady_clock::time_point> first_reading;
};

static std::set<ze_command_list_handle_t> lists;

// Runs what `awaited` depends on and no more, or everything if it is null.
static ze_result_t drain(ze_command_list_handle_t list, ze_event_handle_t awaited) {
    ze_result_t result = ZE_RESULT_SUCCESS;
    auto& pending = list->pending;
    while (!pending.empty() && !(awaited && awaited->signalled)) {
        auto is_barrier = [](const Command& command) { return !command.work; };
        auto next = std::find_if(pending.begin(), pending.end(), is_barrier);
        if (next != pending.begin()) next--;
        Command command = std::move(*next);
        pending.erase(next);
        if (command.work && !result) result = command.work();
        if (command.signal) *command.signal = {command.signal->pool, true};
    }
    return result;
}

ze_result_t drain_every_list() {
    ze_result_t result = ZE_RESULT_SUCCESS;
    for (auto list : lists) {
        if (ze_result_t failure = drain(list, nullptr)) result = failure;
    }
    return result;
}

ze_context_handle_t context_of(ze_command_list_handle_t list) { return list->context; }

ze_result_t defer(ze_command_list_handle_t list, ze_event_handle_t signal, uint32_t waits,
                  Work work) {
    REQUIRE(waits == 0, UNSUPPORTED_FEATURE, "commands that wait for events are not modelled");
    if (signal) {
        REQUIRE(!signal->signalled && !signal->pending_on, INVALID_SYNCHRONIZATION_OBJECT,
                "an event is used again without a reset");
        REQUIRE(signal->pool->context == list->context, INVALID_SYNCHRONIZATION_OBJECT,
                "an event and its list are in different contexts");
        signal->pending_on = list;
    }
    list->pending.push_back({std::move(work), signal});
    return ZE_RESULT_SUCCESS;
}

// Wraps a millisecond after each list's first reading.
static uint64_t clock_ticks(ze_command_list_handle_t list) {
    auto now = std::chrono::steady_clock::now();
    if (!list->first_reading) list->first_reading = now;
    double seconds = std::chrono::duration<double>(now - *list->first_reading).count();
    uint64_t ticks = uint64_t(seconds * TICKS_PER_SECOND) - TICKS_PER_SECOND / 1000;
    return ticks & ((1ull << TIMESTAMP_BITS) - 1);
}

static ze_result_t append_copy(ze_command_list_handle_t list, void* target, const void* source,
                               size_t bytes, ze_event_handle_t signal, uint32_t waits,
                               ze_event_handle_t*) {
    ENTER(zeCommandListAppendMemoryCopy);
    Place from = place_of(source, bytes), to = place_of(target, bytes);
    REQUIRE(from != Place::AcrossAnEdge && to != Place::AcrossAnEdge, INVALID_SIZE,
            "a copy leaves its allocation");
    REQUIRE(from != Place::Host || to != Place::Host, INVALID_ARGUMENT,
            "neither side of a copy is on the device");
    uintptr_t a = uintptr_t(source), b = uintptr_t(target);
    REQUIRE(a + bytes <= b || b + bytes <= a, OVERLAPPING_REGIONS, "a copy overlaps itself");
    return defer(list, signal, waits, [=] {
        std::memcpy(target, source, bytes);
        return ZE_RESULT_SUCCESS;
    });
}

TABLE(CommandList, command_list) {
    table.pfnCreateImmediate = [](ze_context_handle_t context, ze_device_handle_t, auto* desc,
                                  ze_command_list_handle_t* made) {
        ENTER(zeCommandListCreateImmediate);
        REQUIRE(desc->ordinal == COMPUTE_GROUP && desc->index == 0, INVALID_ARGUMENT,
                "a list is not on the compute engine");
        REQUIRE(desc->flags == 0 && desc->mode == ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
                UNSUPPORTED_FEATURE, "only plain asynchronous lists are modelled");
        lists.insert(*made = new _ze_command_list_handle_t(context));
        return ZE_RESULT_SUCCESS;
    };
    table.pfnDestroy = [](ze_command_list_handle_t list) {
        ENTER(zeCommandListDestroy);
        auto is_work = [](const Command& command) { return bool(command.work); };
        REQUIRE(std::none_of(list->pending.begin(), list->pending.end(), is_work),
                HANDLE_OBJECT_IN_USE, "a list is destroyed before its work is done");
        drain(list, nullptr);
        lists.erase(list);
        delete list;
        return ZE_RESULT_SUCCESS;
    };
    table.pfnAppendBarrier = [](auto list, auto signal, uint32_t waits, ze_event_handle_t*) {
        ENTER(zeCommandListAppendBarrier);
        return defer(list, signal, waits, nullptr);
    };
    table.pfnAppendMemoryCopy = append_copy;
    table.pfnAppendLaunchKernel = append_launch;
    table.pfnAppendMemoryPrefetch = [](auto list, const void* start, size_t bytes) {
        ENTER(zeCommandListAppendMemoryPrefetch);
        REQUIRE(place_of(start, bytes) == Place::Shared, INVALID_ARGUMENT,
                "a prefetch is not within one shared allocation");
        return defer(list, nullptr, 0, [=] {
            count("prefetched bytes", bytes);
            return ZE_RESULT_SUCCESS;
        });
    };
    table.pfnAppendWriteGlobalTimestamp = [](auto list, uint64_t* target, auto signal,
                                             uint32_t waits, ze_event_handle_t*) {
        ENTER(zeCommandListAppendWriteGlobalTimestamp);
        REQUIRE(place_of(target, 8) == Place::Device && uintptr_t(target) % 8 == 0,
                INVALID_ARGUMENT, "a timestamp's place is not 8 aligned bytes on the device");
        return defer(list, signal, waits, [=] {
            *target = clock_ticks(list);
            return ZE_RESULT_SUCCESS;
        });
    };
}

TABLE(EventPool, event_pool) {
    table.pfnCreate = [](ze_context_handle_t context, auto* desc, uint32_t, ze_device_handle_t*,
                         ze_event_pool_handle_t* made) {
        ENTER(zeEventPoolCreate);
        REQUIRE(desc->flags & ZE_EVENT_POOL_FLAG_HOST_VISIBLE, INVALID_ARGUMENT,
                "the host cannot see a pool's events");
        *made = new _ze_event_pool_handle_t(context);
        return ZE_RESULT_SUCCESS;
    };
    table.pfnDestroy = [](ze_event_pool_handle_t pool) {
        ENTER(zeEventPoolDestroy);
        REQUIRE(pool->events == 0, HANDLE_OBJECT_IN_USE, "a pool's events outlive it");
        delete pool;
        return ZE_RESULT_SUCCESS;
    };
}

TABLE(Event, event) {
    table.pfnCreate = [](ze_event_pool_handle_t pool, auto* desc, ze_event_handle_t* made) {
        ENTER(zeEventCreate);
        REQUIRE(desc->signal & ZE_EVENT_SCOPE_FLAG_HOST, INVALID_ARGUMENT,
                "an event does not flush the device's caches for the host");
        pool->events++;
        *made = new _ze_event_handle_t{pool};
        return ZE_RESULT_SUCCESS;
    };
    table.pfnDestroy = [](ze_event_handle_t event) {
        ENTER(zeEventDestroy);
        REQUIRE(!event->pending_on, HANDLE_OBJECT_IN_USE, "an event is destroyed while in use");
        event->pool->events--;
        delete event;
        return ZE_RESULT_SUCCESS;
    };
    table.pfnHostSynchronize = [](ze_event_handle_t event, uint64_t) {
        std::lock_guard<std::mutex> held(state_lock);
        REQUIRE(event->signalled || event->pending_on, INVALID_SYNCHRONIZATION_OBJECT,
                "a wait would never end");
        // A lost device does nothing later, so an injected error also ends the work.
        ze_result_t drained =
            event->signalled ? ZE_RESULT_SUCCESS : drain(event->pending_on, event);
        ze_result_t injected = enter("zeEventHostSynchronize");
        return injected ? injected : drained;
    };
    table.pfnHostReset = [](ze_event_handle_t event) {
        ENTER(zeEventHostReset);
        REQUIRE(!event->pending_on, HANDLE_OBJECT_IN_USE, "an event is reset while in use");
        event->signalled = false;
        return ZE_RESULT_SUCCESS;
    };
}
