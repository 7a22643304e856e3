# Upstream's Vulkan and Metal back ends, on which the portable form of the op runs. Include this after cuda.cmake.

# Upstream builds Metal on any Mac, though its kernels are for Apple's own GPUs.
string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}" mac_processor)
if(CMAKE_OSX_ARCHITECTURES)
    set(mac_processor ${CMAKE_OSX_ARCHITECTURES})
endif()
if(APPLE AND NOT mac_processor MATCHES "arm64|aarch64" AND NOT DEFINED CACHE{GGML_METAL})
    set(GGML_METAL OFF)
endif()

set(SFI_VULKAN AUTO CACHE STRING "Build the Vulkan back end: ON, OFF, or AUTO where there is an SDK and no other GPU's")
set_property(CACHE SFI_VULKAN PROPERTY STRINGS AUTO ON OFF)

# Users of llama.cpp know its own switch. The cache holds that only if they gave it.
set(vulkan_wanted ${SFI_VULKAN})
if(SFI_VULKAN STREQUAL AUTO AND DEFINED CACHE{GGML_VULKAN})
    set(vulkan_wanted $CACHE{GGML_VULKAN})
elseif(SFI_VULKAN STREQUAL AUTO AND (APPLE OR GGML_CUDA OR GGML_HIP OR GGML_MUSA OR GGML_SYCL))
    set(vulkan_wanted OFF)
endif()

set(GGML_VULKAN OFF)
if(vulkan_wanted)
    find_package(Vulkan QUIET)
    find_package(SPIRV-Headers CONFIG QUIET HINTS $ENV{VULKAN_SDK})
    if(NOT Vulkan_FOUND OR NOT Vulkan_GLSLC_EXECUTABLE OR NOT SPIRV-Headers_FOUND)
        set(vulkan_problem "Vulkan's headers and loader, glslc and the SPIR-V headers were not all found")
    elseif(vulkan_wanted STREQUAL AUTO AND Vulkan_VERSION VERSION_LESS 1.4)
        set(vulkan_problem "its headers are older than 1.4, and may not compile")
    endif()

    if(NOT vulkan_problem)
        set(GGML_VULKAN ON)
    elseif(vulkan_wanted STREQUAL AUTO)
        message(STATUS "Building without Vulkan: ${vulkan_problem}")
    else()
        message(FATAL_ERROR "Cannot build with Vulkan: ${vulkan_problem}. docs/gpu.md lists what is needed.")
    endif()
endif()
