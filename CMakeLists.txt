cmake_minimum_required(VERSION 3.21)
project(sfi_gguf C CXX)

option(SFI_WERROR "Treat warnings in native/ as errors" OFF)

# Upstream: fetched, checked and patched into the build directory.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

set(UPSTREAM ${CMAKE_BINARY_DIR}/upstream)
file(GLOB patches CONFIGURE_DEPENDS patches/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${patches} scripts/prepare_upstream.py)
execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/scripts/prepare_upstream.py ${UPSTREAM}
    COMMAND_ERROR_IS_FATAL ANY)

set(BUILD_SHARED_LIBS ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
# Upstream would take our repository's commit for its own, and compile again after each of our commits.
set(GIT_EXE OFF)
set(LLAMA_BUILD_NUMBER 0)
set(LLAMA_BUILD_COMMIT sfi-gguf)
# native/llama/decode.cpp lends ggml its threads. OpenMP ends the process where it cannot start one.
set(GGML_OPENMP OFF CACHE BOOL "" FORCE)
# GNU-unique symbols are shared across a whole process, so also with a stock llama.cpp.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-gnu-unique>)

# Files of a unity build name their sources by relative paths, so that ccache serves every checkout (CMake 4).
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)
include(cmake/windows.cmake)
include(cmake/cpu_variants.cmake)
include(cmake/cuda.cmake)
include(cmake/portable.cmake)

set(LLAMA_DIR ${UPSTREAM}/source/vendor/llama.cpp)
add_subdirectory(${LLAMA_DIR} llama.cpp EXCLUDE_FROM_ALL)

# Our sources join upstream's targets, and so get each target's instruction set.

function(sfi_add_sources target)
    target_sources(${target} PRIVATE ${ARGN})
    target_include_directories(${target} PRIVATE native native/include)
    set(options $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-Wall -Wextra $<$<BOOL:${SFI_WERROR}>:-Werror>>)
    set_source_files_properties(${ARGN} TARGET_DIRECTORY ${target} PROPERTIES
        SKIP_UNITY_BUILD_INCLUSION ON
        COMPILE_OPTIONS "${options}")
endfunction()

file(GLOB cpu_sources CONFIGURE_DEPENDS native/cpu/*.cpp)
file(GLOB llama_sources CONFIGURE_DEPENDS native/llama/*.cpp native/portable/*.cpp)

sfi_add_sources(ggml native/backends/find.cpp)
target_include_directories(ggml PRIVATE ${LLAMA_DIR}/ggml/src)
# Back ends are shared libraries, but upstream says so to their users only if it links them in.
target_compile_definitions(ggml INTERFACE GGML_BACKEND_SHARED)
sfi_add_sources(llama ${llama_sources})
target_include_directories(llama PRIVATE ${LLAMA_DIR}/ggml/src)
foreach(backend IN LISTS GGML_AVAILABLE_BACKENDS)
    if(backend MATCHES "^ggml-cpu")
        sfi_add_sources(${backend} ${cpu_sources})
    endif()
endforeach()
sfi_add_cuda()

include(cmake/chat.cmake)
include(cmake/mtmd.cmake)

# The wheel. Under upstream's names, our libllama would bind to the libggml of a stock llama_cpp loaded before it.

foreach(target llama mtmd ggml ggml-base ${GGML_AVAILABLE_BACKENDS})
    set_target_properties(${target} PROPERTIES OUTPUT_NAME sfi-${target})
    # A wheel cannot hold the symbolic links of a versioned library.
    foreach(property VERSION SOVERSION PUBLIC_HEADER)
        set_property(TARGET ${target} PROPERTY ${property})
    endforeach()
    install(TARGETS ${target}
        LIBRARY DESTINATION sfi_gguf/_llama_cpp/lib COMPONENT sfi
        RUNTIME DESTINATION sfi_gguf/_llama_cpp/lib COMPONENT sfi)
endforeach()

install(DIRECTORY ${UPSTREAM}/python/ DESTINATION sfi_gguf COMPONENT sfi)
set(licenses sfi_gguf/_llama_cpp/licenses)
install(FILES ${LLAMA_DIR}/LICENSE DESTINATION ${licenses} RENAME llama.cpp.txt COMPONENT sfi)
install(FILES ${UPSTREAM}/source/LICENSE.md DESTINATION ${licenses} RENAME llama-cpp-python.txt COMPONENT sfi)
