# sfi-chat: native/chat over the part of upstream's common/ that templates, sampling and drafts need. Upstream's
# own llama-common target would bring an HTTP client and take several times as long to build.

set(common ${LLAMA_DIR}/common)
add_library(sfi-chat SHARED EXCLUDE_FROM_ALL)

# Most of the time goes on the same headers, so each group is compiled as one file.
function(sfi_chat_group group)
    foreach(pattern IN LISTS ARGN)
        file(GLOB sources ${common}/${pattern})
        target_sources(sfi-chat PRIVATE ${sources})
        set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
    endforeach()
endfunction()

sfi_chat_group(formats chat.cpp chat-auto-*.cpp chat-diff-analyzer.cpp chat-peg-parser.cpp parsers/*.cpp)
sfi_chat_group(jinja jinja/value.cpp jinja/*.cpp) # value.cpp specializes a template that the others use
sfi_chat_group(grammar json-schema*.cpp peg-parser.cpp trie.cpp unicode.cpp)
sfi_chat_group(sampling common.cpp reasoning-budget.cpp sampling.cpp)
sfi_chat_group(json json.cpp)
sfi_chat_group(speculative speculative.cpp ngram-*.cpp)

file(GLOB chat_sources CONFIGURE_DEPENDS native/chat/*.cpp)
sfi_add_sources(sfi-chat ${chat_sources})

set_target_properties(sfi-chat PROPERTIES
    UNITY_BUILD ON
    UNITY_BUILD_MODE GROUP
    UNITY_BUILD_CODE_AFTER_INCLUDE "#undef FILENAME"
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON)
target_compile_features(sfi-chat PRIVATE cxx_std_17)
target_include_directories(sfi-chat SYSTEM PRIVATE ${common} ${LLAMA_DIR}/vendor)
# None of this is hot, and -O3 doubles the wait.
target_compile_options(sfi-chat PRIVATE
    "$<IF:$<CXX_COMPILER_ID:MSVC>,/utf-8;/bigobj,-O1;-ffunction-sections;-fdata-sections>")
# Dropping unused code would hide from CI a symbol that Windows' linker misses.
if(NOT SFI_WERROR)
    target_link_options(sfi-chat PRIVATE
        $<$<PLATFORM_ID:Linux>:LINKER:--gc-sections,--no-undefined>
        $<$<PLATFORM_ID:Darwin>:LINKER:-dead_strip>)
endif()
find_package(Threads REQUIRED)
target_link_libraries(sfi-chat PRIVATE llama Threads::Threads)

install(TARGETS sfi-chat
    LIBRARY DESTINATION sfi_gguf/_llama_cpp/lib COMPONENT sfi
    RUNTIME DESTINATION sfi_gguf/_llama_cpp/lib COMPONENT sfi)
install(FILES ${LLAMA_DIR}/licenses/LICENSE-jsonhpp
    DESTINATION sfi_gguf/_llama_cpp/licenses RENAME nlohmann-json.txt COMPONENT sfi)
