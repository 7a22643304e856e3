# The CPU op alone, behind runner.cpp. tests/support/kernel_runner.py builds this once for each instruction set.
cmake_minimum_required(VERSION 3.21)
project(sfi_kernel_runner CXX)

set(native ${PROJECT_SOURCE_DIR}/../../../native)
file(GLOB sources CONFIGURE_DEPENDS ${native}/cpu/*.cpp)
list(FILTER sources EXCLUDE REGEX "ggml-hooks")

find_package(Threads REQUIRED)
add_executable(runner runner.cpp ${sources})
target_compile_features(runner PRIVATE cxx_std_17)
target_include_directories(runner PRIVATE . ${native} ${native}/include)
target_link_libraries(runner PRIVATE Threads::Threads)
set_target_properties(runner PROPERTIES RUNTIME_OUTPUT_DIRECTORY $<1:${PROJECT_BINARY_DIR}>)
if(NOT MSVC)
    target_compile_options(runner PRIVATE -Wall -Wextra -Werror)
endif()
