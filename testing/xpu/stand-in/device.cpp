// The driver, its device and their contexts.
#include <cstring>

#include "stand_in.h"

struct _ze_driver_handle_t {};
struct _ze_device_handle_t {};
struct _ze_context_handle_t {
    int children = 0;
};

static _ze_driver_handle_t the_driver;
static _ze_device_handle_t the_device;

Child::Child(ze_context_handle_t context) : context(context) {
    context->children++;
    count("objects", 1);
}

Child::~Child() {
    context->children--;
    count("objects", -1);
}

// Answers a call that is made for the number of items, then for the items.
template <class Item, class Fill>
static ze_result_t enumerate(uint32_t available, uint32_t* wanted, Item* items, Fill fill) {
    if (*wanted == 0 || *wanted > available) *wanted = available;
    for (uint32_t index = 0; items && index < *wanted; index++) fill(index, items[index]);
    return ZE_RESULT_SUCCESS;
}

TABLE(Global, global) {
    table.pfnInit = [](ze_init_flags_t) {
        ENTER(zeInit);
        return ZE_RESULT_SUCCESS;
    };
}

TABLE(Driver, driver) {
    table.pfnGet = [](uint32_t* wanted, ze_driver_handle_t* drivers) {
        ENTER(zeDriverGet);
        return enumerate(1, wanted, drivers, [](uint32_t, auto& driver) { driver = &the_driver; });
    };
    table.pfnGetApiVersion = [](ze_driver_handle_t, ze_api_version_t* version) {
        *version = ZE_API_VERSION_1_3;
        return ZE_RESULT_SUCCESS;
    };
    table.pfnGetProperties = [](ze_driver_handle_t, ze_driver_properties_t* properties) {
        properties->uuid = {{1}};
        properties->driverVersion = 1;
        return ZE_RESULT_SUCCESS;
    };
    table.pfnGetExtensionProperties = [](ze_driver_handle_t, uint32_t* wanted, auto*) {
        *wanted = 0;
        return ZE_RESULT_SUCCESS;
    };
}

TABLE(Device, device) {
    table.pfnGet = [](ze_driver_handle_t, uint32_t* wanted, ze_device_handle_t* devices) {
        ENTER(zeDeviceGet);
        return enumerate(1, wanted, devices, [](uint32_t, auto& device) { device = &the_device; });
    };
    table.pfnGetProperties = [](ze_device_handle_t, ze_device_properties_t* properties) {
        ENTER(zeDeviceGetProperties);
        *properties = {properties->stype, properties->pNext, ZE_DEVICE_TYPE_GPU, 0x8086};
        properties->maxMemAllocSize = ALLOCATION_LIMIT;
        properties->numSlices = properties->numSubslicesPerSlice = 2;
        bool in_hertz = properties->stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2;
        properties->timerResolution =
            in_hertz ? TICKS_PER_SECOND : 1'000'000'000 / TICKS_PER_SECOND;
        properties->timestampValidBits = TIMESTAMP_BITS;
        std::strcpy(properties->name, "Level Zero stand-in on the CPU");
        return ZE_RESULT_SUCCESS;
    };
    table.pfnGetMemoryProperties = [](ze_device_handle_t, uint32_t* wanted, auto* memories) {
        ENTER(zeDeviceGetMemoryProperties);
        auto fill = [](uint32_t, auto& memory) { memory.totalSize = MEMORY_BYTES; };
        return enumerate(1, wanted, memories, fill);
    };
    table.pfnGetCommandQueueGroupProperties = [](ze_device_handle_t, uint32_t* wanted,
                                                 auto* groups) {
        ENTER(zeDeviceGetCommandQueueGroupProperties);
        return enumerate(2, wanted, groups, [](uint32_t index, auto& group) {
            group.flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY;
            if (index == COMPUTE_GROUP) group.flags |= ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
            group.numQueues = 1;
        });
    };
}

TABLE(Context, context) {
    table.pfnCreate = [](ze_driver_handle_t, const ze_context_desc_t*, ze_context_handle_t* made) {
        ENTER(zeContextCreate);
        *made = new _ze_context_handle_t;
        count("objects", 1);
        return ZE_RESULT_SUCCESS;
    };
    table.pfnDestroy = [](ze_context_handle_t context) {
        ENTER(zeContextDestroy);
        REQUIRE(context->children == 0, HANDLE_OBJECT_IN_USE, "a context's objects outlive it");
        delete context;
        count("objects", -1);
        return ZE_RESULT_SUCCESS;
    };
}
