# sfi-mtmd: upstream's encoder of pictures. It is loaded at the first picture.

set(MTMD_VIDEO OFF CACHE BOOL "" FORCE)
get_directory_property(LLAMA_VERSION_BASE DIRECTORY ${LLAMA_DIR} DEFINITION LLAMA_VERSION_BASE)
get_directory_property(LLAMA_VERSION_MAJOR DIRECTORY ${LLAMA_DIR} DEFINITION LLAMA_VERSION_MAJOR)
add_subdirectory(${LLAMA_DIR}/tools/mtmd mtmd EXCLUDE_FROM_ALL)

# It builds graphs, and ggml runs them. Only the resizing is hot, and -O3 for the rest doubles the wait.
target_compile_options(mtmd PRIVATE "$<IF:$<CXX_COMPILER_ID:MSVC>,/utf-8;/bigobj,-O1>")
set_source_files_properties(${LLAMA_DIR}/tools/mtmd/mtmd-image.cpp TARGET_DIRECTORY mtmd PROPERTIES
    COMPILE_OPTIONS $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O2>)
set_property(TARGET mtmd PROPERTY PRIVATE_HEADER)

set(licenses sfi_gguf/_llama_cpp/licenses)
install(FILES ${LLAMA_DIR}/vendor/hash/xxhash/LICENSE DESTINATION ${licenses} RENAME xxhash.txt COMPONENT sfi)
install(FILES ${LLAMA_DIR}/vendor/hash/rotate-bits/LICENSE.md DESTINATION ${licenses} RENAME rotate-bits.txt COMPONENT sfi)
