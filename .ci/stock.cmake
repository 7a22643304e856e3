# Included in the build of a stock llama-cpp-python. It forces on llama.cpp's `common` library, which takes half of the
# build's time, and which its Python never loads.
set(LLAMA_BUILD_COMMON OFF)
