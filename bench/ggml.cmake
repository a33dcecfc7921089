# cmake includes this file after each project() call of llama.cpp.

# llama-cpp-sys-2 builds ggml for this CPU only under `-C target-cpu=native`, which would also give
# our own kernels an advantage that users do not get.
set(GGML_NATIVE ON CACHE BOOL "" FORCE)

# The model loaders are most of the build time, and no case runs them.
if(PROJECT_NAME STREQUAL "llama.cpp")
    file(TOUCH "${CMAKE_BINARY_DIR}/empty.cpp")
    cmake_language(DEFER CALL set_property TARGET llama PROPERTY SOURCES "${CMAKE_BINARY_DIR}/empty.cpp")
endif()
