// Stands in for CUDA's header. instructions.cpp has the bodies.
#pragma once

#include "cuda_runtime.h"

struct __half2 {
    uint32_t bits;
};

__half2 __floats2half2_rn(float x, float y);
float2  __half22float2(__half2 pair);
__half2 __hsub2(__half2 a, __half2 b);
__half2 __hmul2(__half2 a, __half2 b);
