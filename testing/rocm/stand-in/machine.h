// What a module compiled for the host and the stand-in library know of each other.
#pragma once

namespace stand_in {

// The running thread's view of the GPU. Each module has one, which the library fills in.
struct Machine {
    unsigned thread, block, grid_threads;
    void (*barrier)();
    unsigned (*read_lane)(unsigned lane, unsigned own_value);
    void* (*shared)(unsigned long bytes, unsigned long alignment);
};

// Exported as `entry_NAME` for each kernel.
struct Entry {
    void (*run)(const void* arguments);
    unsigned long argument_bytes;
    unsigned wave;
    Machine* machine;
};

}  // namespace stand_in
