// Counters and injected errors, which tests reach by opening this library themselves.
#include <cstdio>

#include "stand_in.h"

std::mutex state_lock;

static std::map<std::string, int64_t> counters;
static std::map<std::string, ze_result_t> injected;

void count(const std::string& name, int64_t amount) { counters[name] += amount; }

ze_result_t enter(const char* call) {
    count(call, 1);
    auto error = injected.extract(call);
    return error ? error.mapped() : ZE_RESULT_SUCCESS;
}

ze_result_t refuse(ze_result_t result, const std::string& reason) {
    std::fprintf(stderr, "Level Zero stand-in: %s\n", reason.c_str());
    count("refusals", 1);
    return result;
}

// Makes the next use of `call` fail.
extern "C" ZE_DLLEXPORT void stand_in_fail(const char* call, ze_result_t result) {
    std::lock_guard<std::mutex> held(state_lock);
    injected[call] = result;
}

extern "C" ZE_DLLEXPORT int64_t stand_in_counter(const char* name) {
    std::lock_guard<std::mutex> held(state_lock);
    return counters[name];
}
