// Modules and kernels, on Intel's OpenCL CPU runtime. It shares this process's addresses.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <iterator>
#include <memory>
#include <set>
#include <sstream>
#include <vector>

#include "stand_in.h"

struct _ze_module_build_log_handle_t {
    std::string text;
};

struct _ze_module_handle_t : Child {
    using Child::Child;
    cl_program program;
    int kernels = 0;
};

struct _ze_kernel_handle_t {
    ze_module_handle_t module;
    // Each launch that has not run holds a reference too.
    std::shared_ptr<_cl_kernel> compiled;
    size_t group_size = 0;
    ze_kernel_indirect_access_flags_t indirect_access = 0;
    std::vector<uint8_t> argument;
};

namespace {

struct Runtime {
    cl_device_id device = nullptr;
    cl_context context = nullptr;
    cl_command_queue queue = nullptr;
    // By their SPIR-V, so that a process builds each once.
    std::map<std::string, cl_program> programs;

    Runtime() {
        cl_platform_id platform;
        if (clGetPlatformIDs(1, &platform, nullptr)) return;
        if (clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &device, nullptr)) return;
        context = clCreateContext(nullptr, 1, &device, nullptr, nullptr, nullptr);
        queue = clCreateCommandQueueWithProperties(context, device, nullptr, nullptr);
    }

    // Gives null, and the reason in `log`, if the module does not build.
    cl_program build(const std::string& spirv, std::string& log) {
        if (programs.count(spirv)) return programs[spirv];
        std::string file = CACHE "/" + std::to_string(std::hash<std::string>()(spirv));
        std::ifstream kept(file, std::ios::binary);
        cl_program program =
            kept ? restore(kept)
                 : clCreateProgramWithIL(context, spirv.data(), spirv.size(), nullptr);
        if (!program) return log = "the module is not SPIR-V", nullptr;
        const char* options = "-cl-std=CL3.0 -cl-fp32-correctly-rounded-divide-sqrt";
        if (!clBuildProgram(program, 1, &device, options, nullptr, nullptr)) {
            if (!kept) keep(program, file);
            return programs[spirv] = program;
        }
        size_t bytes = 0;
        clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, 0, nullptr, &bytes);
        log.resize(bytes);
        clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, bytes, log.data(), nullptr);
        clReleaseProgram(program);
        return nullptr;
    }

    // A build takes many seconds, so later processes start from its result.
    static void keep(cl_program program, const std::string& file) {
        size_t bytes = 0;
        clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof bytes, &bytes, nullptr);
        std::string binary(bytes, 0), partial = file + "." + std::to_string(getpid());
        char* start = binary.data();
        if (clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof start, &start, nullptr)) return;
        bool written = bool(std::ofstream(partial, std::ios::binary) << binary << std::flush);
        if (written) std::rename(partial.c_str(), file.c_str());
    }

    cl_program restore(std::ifstream& kept) {
        std::vector<unsigned char> binary{std::istreambuf_iterator<char>(kept), {}};
        const unsigned char* start = binary.data();
        size_t bytes = binary.size();
        return clCreateProgramWithBinary(context, 1, &device, &bytes, &start, nullptr, nullptr);
    }
};

Runtime& runtime() {
    static Runtime& only = *new Runtime;
    return only;
}

// A CPU gives the right answers without these options and a GPU does not. Any other option could
// change the arithmetic.
bool are_the_needed_options(const char* flags) {
    std::istringstream text(flags ? flags : "");
    std::set<std::string> given{std::istream_iterator<std::string>(text), {}};
    return given == std::set<std::string>{"-ze-fp32-correctly-rounded-divide-sqrt",
                                          "-ze-opt-greater-than-4GB-buffer-required"};
}

ze_result_t run(cl_kernel kernel, const std::vector<uint8_t>& argument, size_t group,
                size_t groups) {
    count("kernels run", 1);
    cl_int error = clSetKernelArg(kernel, 0, argument.size(), argument.data());
    size_t items = group * groups;
    cl_command_queue queue = runtime().queue;
    bool within = within_bounds([&] {
        if (error) return;
        error =
            clEnqueueNDRangeKernel(queue, kernel, 1, nullptr, &items, &group, 0, nullptr, nullptr);
        if (!error) error = clFinish(queue);
    });
    char name[128] = {};
    clGetKernelInfo(kernel, CL_KERNEL_FUNCTION_NAME, sizeof name - 1, name, nullptr);
    REQUIRE(!error, DEVICE_LOST, name + (" failed with OpenCL error " + std::to_string(error)));
    REQUIRE(within, DEVICE_LOST, name + std::string(" went outside an allocation"));
    return ZE_RESULT_SUCCESS;
}

}  // namespace

ze_result_t append_launch(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                          const ze_group_count_t* grid, ze_event_handle_t signal, uint32_t waits,
                          ze_event_handle_t*) {
    ENTER(zeCommandListAppendLaunchKernel);
    constexpr uint32_t needed =
        ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE | ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED;
    REQUIRE((kernel->indirect_access & needed) == needed, INVALID_ARGUMENT,
            "a kernel's memory would not be resident: it lacks the indirect access flags");
    REQUIRE(kernel->module->context == context_of(list), INVALID_ARGUMENT,
            "a kernel and its list are in different contexts");
    REQUIRE(kernel->group_size, INVALID_GROUP_SIZE_DIMENSION, "a kernel has no group size");
    REQUIRE(!kernel->argument.empty(), INVALID_ARGUMENT, "a kernel has no argument");
    size_t groups = grid->groupCountX;
    REQUIRE(groups > 0 && groups * kernel->group_size <= UINT32_MAX && grid->groupCountY == 1 &&
                grid->groupCountZ == 1,
            INVALID_GLOBAL_WIDTH_DIMENSION, "a grid is empty, too large or not one-dimensional");
    return defer(list, signal, waits, [now = *kernel, groups] {
        return run(now.compiled.get(), now.argument, now.group_size, groups);
    });
}

TABLE(Module, module) {
    table.pfnCreate = [](ze_context_handle_t context, ze_device_handle_t, auto* desc,
                         ze_module_handle_t* made, ze_module_build_log_handle_t* log) {
        ENTER(zeModuleCreate);
        REQUIRE(desc->format == ZE_MODULE_FORMAT_IL_SPIRV, INVALID_ENUMERATION, "not SPIR-V");
        REQUIRE(are_the_needed_options(desc->pBuildFlags), INVALID_ARGUMENT,
                "a module's options must ask for correct rounding and 64-bit offsets, and no more");
        REQUIRE(runtime().queue, DEPENDENCY_UNAVAILABLE, "Intel's OpenCL CPU runtime is missing");
        std::string spirv((const char*)desc->pInputModule, desc->inputSize), text;
        cl_program program = runtime().build(spirv, text);
        if (log) *log = new _ze_module_build_log_handle_t{text}, count("objects", 1);
        if (!program) return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
        *made = new _ze_module_handle_t(context);
        (*made)->program = program;
        return ZE_RESULT_SUCCESS;
    };
    table.pfnDestroy = [](ze_module_handle_t module) {
        ENTER(zeModuleDestroy);
        REQUIRE(module->kernels == 0, HANDLE_OBJECT_IN_USE, "a module's kernels outlive it");
        delete module;
        return ZE_RESULT_SUCCESS;
    };
}

TABLE(ModuleBuildLog, module_build_log) {
    table.pfnGetString = [](ze_module_build_log_handle_t log, size_t* bytes, char* text) {
        ENTER(zeModuleBuildLogGetString);
        if (text) std::strncpy(text, log->text.c_str(), *bytes);
        *bytes = log->text.size() + 1;
        return ZE_RESULT_SUCCESS;
    };
    table.pfnDestroy = [](ze_module_build_log_handle_t log) {
        ENTER(zeModuleBuildLogDestroy);
        delete log;
        count("objects", -1);
        return ZE_RESULT_SUCCESS;
    };
}

TABLE(Kernel, kernel) {
    table.pfnCreate = [](ze_module_handle_t module, auto* desc, ze_kernel_handle_t* made) {
        ENTER(zeKernelCreate);
        cl_kernel compiled = clCreateKernel(module->program, desc->pKernelName, nullptr);
        REQUIRE(compiled, INVALID_KERNEL_NAME, std::string("no kernel is ") + desc->pKernelName);
        module->kernels++;
        *made = new _ze_kernel_handle_t{module, {compiled, clReleaseKernel}};
        return ZE_RESULT_SUCCESS;
    };
    table.pfnDestroy = [](ze_kernel_handle_t kernel) {
        ENTER(zeKernelDestroy);
        REQUIRE(kernel->compiled.use_count() == 1, HANDLE_OBJECT_IN_USE,
                "a kernel is destroyed before it has run");
        kernel->module->kernels--;
        delete kernel;
        return ZE_RESULT_SUCCESS;
    };
    table.pfnSetGroupSize = [](ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z) {
        ENTER(zeKernelSetGroupSize);
        size_t required[3] = {};
        clGetKernelWorkGroupInfo(kernel->compiled.get(), runtime().device,
                                 CL_KERNEL_COMPILE_WORK_GROUP_SIZE, sizeof required, required,
                                 nullptr);
        REQUIRE(x == required[0] && y == required[1] && z == required[2],
                INVALID_GROUP_SIZE_DIMENSION, "a group size is not the one in the module");
        kernel->group_size = x;
        return ZE_RESULT_SUCCESS;
    };
    table.pfnSetIndirectAccess = [](ze_kernel_handle_t kernel, uint32_t flags) {
        ENTER(zeKernelSetIndirectAccess);
        kernel->indirect_access = flags;
        return ZE_RESULT_SUCCESS;
    };
    table.pfnSetArgumentValue = [](auto kernel, uint32_t index, size_t bytes, const void* value) {
        ENTER(zeKernelSetArgumentValue);
        REQUIRE(index == 0, INVALID_KERNEL_ARGUMENT_INDEX, "a kernel has one argument");
        REQUIRE(value && !clSetKernelArg(kernel->compiled.get(), 0, bytes, value),
                INVALID_KERNEL_ARGUMENT_SIZE, "an argument's size is not the kernel's");
        kernel->argument.assign((const uint8_t*)value, (const uint8_t*)value + bytes);
        return ZE_RESULT_SUCCESS;
    };
}
