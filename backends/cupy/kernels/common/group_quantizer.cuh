// The columns of a token that share a scale, as a team of threads quantizes them.
#pragma once
#include "ptx/convert.cuh"
#include "common/amax.cuh"

// A run is 16 bytes of the input where its rows are contiguous, and start and end on 16 bytes; otherwise one element.
constexpr int RUN = INPUT_ALIGNED ? 16 / sizeof(In) : 1;

// int8 has no NaN, so a span that holds one gets NaN in place of the given scale.
constexpr bool SEEKS_NAN = GIVEN_SCALE && IS_INT8<Code>;

struct alignas(RUN) CodeRun {
  Code at[RUN];
};

// Spreads a range that reaches `above` and `below` zero over `steps` steps.
struct ScaleRule {
  double steps, smallest;

  __device__ float operator()(Magnitude above, Magnitude below = 0) const {
    const float scale = __uint_as_float(above) / float(steps) + (below ? __uint_as_float(below) / float(steps) : 0);
    return scale < float(smallest) ? float(smallest) : scale;
  }
};

// x / scale with the division's own rounding, and none of its branches.
struct Divider {
  float scale, reciprocal = 1 / scale;

  // NaN wherever an infinity is involved.
  __device__ float finite(float x) const {
    const float estimate = x * reciprocal;
    return fmaf(-fmaf(estimate, scale, -x), reciprocal, estimate);
  }

  __device__ float any(float x) const { return finite(x) == finite(x) ? finite(x) : x * reciprocal; }
};

// Each thread holds HELD runs in registers. A span that fits there is read once; a longer one twice, sweep by sweep.
template <int TEAM> class Span {
 public:
  // Starts loading.
  __device__ Span(const In* data, i64 stride, i64 length) : data(data), stride(stride), length(length) { load(0); }

  // How far this thread's values reach above and below zero.
  __device__ uint2 reach() {
    u32 highest = 0, lowest = 0;
    for (i64 sweep = 0; sweep < length; sweep += SWEEP) {
#pragma unroll
      for (int i = 0; i < HELD * WORDS; ++i) widen_range<In>(lowest, highest, held[i / WORDS].at[i % WORDS]);
      if (length > SWEEP) load(sweep + SWEEP < length ? sweep + SWEEP : 0);
    }
    return {magnitude(highest), magnitude(lowest)};
  }

  // Rounds `to_steps(x)`, and calls `store(column, codes)` for each of this thread's runs.
  template <class ToSteps, class Store> __device__ void encode(ToSteps to_steps, Store store) {
    for (i64 sweep = 0; sweep < length; sweep += SWEEP) {
      if (sweep) load(sweep);
      const int live = live_columns(sweep);
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        float steps[RUN];
#pragma unroll
        for (int j = 0; j < RUN; ++j) steps[j] = to_steps(element<In>(held[i].at[j / PER_WORD], j % PER_WORD));
        CodeRun codes{{from_float<Code>(steps[0])}};
#pragma unroll
        for (int j = 0; j + 4 <= RUN; j += 4) reinterpret_cast<u32*>(&codes)[j / 4] = pack_four<Code>(steps + j);
        if (column(i) < live) store(sweep + column(i), codes);
      }
    }
  }

 private:
  static constexpr int SWEEP = TEAM * HELD * RUN, PER_WORD = 4 / sizeof(In), WORDS = INPUT_ALIGNED ? 4 : 1;
  struct alignas(4 * WORDS) Words {
    u32 at[WORDS];
  };

  __device__ static int column(int run) { return (run * TEAM + threadIdx.x % TEAM) * RUN; }
  __device__ int live_columns(i64 sweep) const { return smaller<i64>(length - sweep, SWEEP); }

  __device__ static Magnitude magnitude(u32 word) {
    return larger(magnitude_of(element<In>(word, 0)), magnitude_of(element<In>(word, PER_WORD - 1)));
  }

  __device__ void load(i64 sweep) {
    const int live = live_columns(sweep);
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      held[i] = {};
      if (column(i) >= live) continue;
      if constexpr (INPUT_ALIGNED)
        held[i] = *reinterpret_cast<const Words*>(data + sweep + column(i));
      else
        memcpy(&held[i], data + (sweep + column(i)) * stride, sizeof(In));
    }
  }

  const In* data;
  i64 stride, length;
  Words held[HELD];
};
