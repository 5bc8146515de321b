// The gated activations between an expert's two GEMMs. A launcher names one as the setting `Gating`.
#pragma once
#include "common/types.cuh"

__device__ inline float times_sigmoid(float x, float of) { return __fdividef(x, 1 + __expf(-of)); }

struct Silu {
  __device__ static float apply(float gate, float up) { return times_sigmoid(gate, gate) * up; }
};

// GELU's (1 + tanh(z)) / 2 is sigmoid(2 z).
struct GeluTanh {
  __device__ static float apply(float gate, float up) {
    return times_sigmoid(gate, 1.5957691216f * gate * (1 + 0.044715f * gate * gate)) * up;
  }
};

// With the limit as their first argument, `minimum` and `maximum` keep a NaN.
struct GptOss {
  __device__ static float apply(float gate, float up) {
    const float limited = minimum(7.f, gate);
    return times_sigmoid(limited, 1.702f * limited) * (minimum(7.f, maximum(-7.f, up)) + 1);
  }
};
