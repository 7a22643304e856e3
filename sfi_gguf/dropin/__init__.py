"""llama-cpp-python's `Llama`, as an adapter over the engine."""
