# Which builds of the CPU back end there are to choose from at run time. Included before upstream's CMake.

set(SFI_CPU_VARIANTS common CACHE STRING "native, common, all, or a list of upstream's names for CPU variants")

# Each costs about two core-minutes. Names of other architectures are passed over.
set(common_variants x64 haswell skylakex armv8.0_1 armv8.2_2 apple_m1 apple_m2_m3)

# The best variant beyond those that both this CPU and the compiler have, by a macro that marks it.
function(sfi_add_host_variant list)
    if(MSVC) # it cannot say what the host has
        set(${list} ${${list}} cascadelake alderlake PARENT_SCOPE)
        return()
    endif()
    file(TOUCH ${CMAKE_BINARY_DIR}/empty.c)
    execute_process(COMMAND ${CMAKE_C_COMPILER} ${CMAKE_C_COMPILER_ARG1} -march=native -dM -E ${CMAKE_BINARY_DIR}/empty.c
        OUTPUT_VARIABLE macros ERROR_QUIET)
    foreach(rule
            "sapphirerapids;__AMX_INT8__" "zen4;__AVX512BF16__;__AVX512VBMI__" "cooperlake;__AVX512BF16__"
            "icelake;__AVX512VNNI__;__AVX512VBMI__" "cascadelake;__AVX512VNNI__" "alderlake;__AVXVNNI__"
            "armv8.6_1;__ARM_FEATURE_MATMUL_INT8;__ARM_FEATURE_SVE")
        list(POP_FRONT rule variant)
        foreach(macro IN LISTS rule)
            if(NOT macros MATCHES "#define ${macro} ")
                unset(variant)
            endif()
        endforeach()
        if(variant)
            set(${list} ${${list}} ${variant} PARENT_SCOPE)
            return()
        endif()
    endforeach()
endfunction()

string(REPLACE "," ";" variants "${SFI_CPU_VARIANTS}")
string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}" processor)
if(NOT variants STREQUAL "native"
   AND NOT processor MATCHES "^(x86_64|amd64)$"
   AND NOT (processor MATCHES "^(aarch64|arm64)$" AND CMAKE_SYSTEM_NAME MATCHES "^(Linux|Darwin)$"))
    message(WARNING "${CMAKE_SYSTEM_NAME} on ${processor} has no CPU variants, so this build is for this CPU only.")
    set(variants native)
endif()

# None of these is cached, so an editable build cannot leave its settings to a later wheel.
set(GGML_BACKEND_DL ON)
set(GGML_NATIVE OFF)
set(GGML_CPU_ALL_VARIANTS ON)
if(variants STREQUAL "native")
    set(GGML_NATIVE ON)
    set(GGML_CPU_ALL_VARIANTS OFF)
elseif(variants STREQUAL "common")
    set(GGML_CPU_VARIANTS ${common_variants})
    if(NOT CMAKE_CROSSCOMPILING)
        sfi_add_host_variant(GGML_CPU_VARIANTS)
    endif()
elseif(NOT variants STREQUAL "all")
    set(GGML_CPU_VARIANTS ${variants})
    list(TRANSFORM variants PREPEND ggml-cpu- OUTPUT_VARIABLE named_backends)
endif()
# Upstream only ever adds to this list.
unset(GGML_AVAILABLE_BACKENDS CACHE)

function(sfi_check_cpu_variants)
    foreach(backend IN LISTS named_backends)
        if(NOT TARGET ${backend})
            message(FATAL_ERROR "There is no ${backend} on this platform. docs/upstream.md lists the CPU variants.")
        endif()
    endforeach()
endfunction()
cmake_language(DEFER CALL sfi_check_cpu_variants)
