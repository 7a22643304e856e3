# What Windows' compilers and its linker need. Included before upstream's CMake, so that it holds for every library.

if(MSVC)
    # An app may have loaded an older msvcp140.dll, in which locking a mutex that was built constexpr crashes.
    add_compile_definitions(_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
    # The default parser rejects nested generic lambdas.
    add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,MSVC>:/Zc:lambda>)
    # With /EHsc a C function is taken never to throw, but ggml's do while a model loads: see native/llama/aborts.cpp.
    string(REPLACE /EHsc /EHs CMAKE_CXX_FLAGS "${CMAKE_CXX_FLAGS}")
elseif(MINGW)
    # From Windows 8 on, ggml's C names a structure that the headers of mingw-w64 10 lack.
    add_compile_definitions(_WIN32_WINNT=$<IF:$<COMPILE_LANGUAGE:C>,0x0601,0x0A00>)
    # Here upstream counts on the linker to export everything, which it stops doing at the first dllexport of ours.
    cmake_language(DEFER CALL target_link_options ggml PRIVATE LINKER:--export-all-symbols)
    cmake_language(DEFER CALL target_link_options llama PRIVATE LINKER:--export-all-symbols)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
        # GCC spills AVX registers with aligned moves, to a stack that it does not align.
        add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-Wa,-mbig-obj,-muse-unaligned-vector-move>)
    endif()
elseif(SFI_WERROR AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # A DLL must find every symbol that it names. So must CI's libraries.
    add_link_options(LINKER:--no-undefined)
endif()
