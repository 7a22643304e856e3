# The CUDA op's test programs that need no nvcc. tests/support/cuda_tools.py builds them.
cmake_minimum_required(VERSION 3.21)
project(sfi_cuda_tests CXX)

set(GGML_SOURCE "" CACHE PATH "The patched ggml")
set(GGML_LIBRARIES "" CACHE STRING "The installed package's ggml and ggml-base")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Werror -Wno-unknown-pragmas -fno-strict-aliasing)

set(native ${PROJECT_SOURCE_DIR}/../../../native)
include_directories(emulator ${native} ${native}/include ${native}/cuda)

file(GLOB kernels CONFIGURE_DEPENDS ${native}/cuda/*.cu)
list(FILTER kernels EXCLUDE REGEX "ggml-hooks")
set(mutant ${PROJECT_BINARY_DIR}/mutant.cu)
set_source_files_properties(${kernels} ${mutant} PROPERTIES LANGUAGE CXX GENERATED ON)

# It changes stacks behind the backs of the sanitizers and of the CPU's shadow stack.
add_library(emulator OBJECT emulator/blocks.cpp emulator/instructions.cpp emulator/runtime.cpp)
target_compile_options(emulator PRIVATE -O2 -fcf-protection=none)

add_library(sanitized STATIC ${kernels} runner.cpp)
set(sanitize -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
target_compile_options(sanitized PUBLIC -O1 ${sanitize})
target_link_options(sanitized PUBLIC ${sanitize})

add_executable(runner)
target_link_libraries(runner PRIVATE emulator sanitized)

# The runner, with a broken copy of one file in place of the library's.
add_executable(mutant ${mutant})
target_link_libraries(mutant PRIVATE emulator sanitized)

# These two are loaded into Python.
add_library(device MODULE emulator/device.cpp ${kernels})
target_compile_options(device PRIVATE -O1)
target_link_libraries(device PRIVATE emulator ${GGML_LIBRARIES})

add_library(timing MODULE timing.cpp)
target_link_libraries(timing PRIVATE ${GGML_LIBRARIES})

# Only theirs, or giving GGML_SOURCE would rebuild the runner while another test runs it.
foreach(target device timing)
    target_include_directories(${target} SYSTEM PRIVATE ${GGML_SOURCE}/include ${GGML_SOURCE}/src)
endforeach()
