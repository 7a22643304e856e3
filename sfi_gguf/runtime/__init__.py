"""llama.cpp as a library: its bindings, back ends and loaded weights, and the machine that it runs on."""
