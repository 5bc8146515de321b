// Dynamic quantization of one group, the columns of a token that share a scale, by several threads from registers.
#pragma once
#include "common/scale_rule.cuh"
#include "ptx/convert.cuh"

// A vector is 16 bytes of the input where its rows are contiguous, and start and end on 16 bytes. Otherwise it is one
// element.
constexpr int VEC_SIZE = INPUT_ALIGNED ? 16 / sizeof(In) : 1;

// int8 has no NaN, so a group that holds one gets NaN in place of the given scale.
constexpr bool CHECKS_NAN = GIVEN_SCALE && IS_INT8<Code>;

struct alignas(VEC_SIZE) CodeVector {
  Code at[VEC_SIZE];
};

// Each of the GROUP_THREADS threads keeps VECS_PER_THREAD vectors in registers. A group that fits there is read once. A
// longer one is read twice, a tile of that size at a time.
template <int GROUP_THREADS> class GroupQuantizer {
 public:
  // The constructor starts loading the first tile.
  __device__ GroupQuantizer(const In* data, i64 stride, i64 length) : data(data), stride(stride), length(length) {
    load(0);
  }

  // Returns how far this thread's values extend above and below zero, as AbsBits.
  __device__ uint2 range() {
    u32 highest = 0, lowest = 0;
    for (i64 start = 0; start < length; start += TILE_SIZE) {
#pragma unroll
      for (int i = 0; i < VECS_PER_THREAD * WORDS; ++i)
        update_min_max<In>(lowest, highest, vectors[i / WORDS].at[i % WORDS]);
      if (length > TILE_SIZE) load(start + TILE_SIZE < length ? start + TILE_SIZE : 0);
    }
    return {amax(highest), amax(lowest)};
  }

  // Rounds `to_steps(x)` to codes, and calls `store(column, codes)` for each of this thread's vectors.
  template <class ToSteps, class Store> __device__ void quantize(ToSteps to_steps, Store store) {
    for (i64 start = 0; start < length; start += TILE_SIZE) {
      if (start) load(start);
      const int valid = valid_columns(start);
#pragma unroll
      for (int i = 0; i < VECS_PER_THREAD; ++i) {
        float steps[VEC_SIZE];
#pragma unroll
        for (int j = 0; j < VEC_SIZE; ++j) steps[j] = to_steps(unpack<In>(vectors[i].at[j / PER_WORD], j % PER_WORD));
        CodeVector codes{{from_float<Code>(steps[0])}};
#pragma unroll
        for (int j = 0; j + 4 <= VEC_SIZE; j += 4) reinterpret_cast<u32*>(&codes)[j / 4] = pack_four<Code>(steps + j);
        if (column(i) < valid) store(start + column(i), codes);
      }
    }
  }

 private:
  static constexpr int TILE_SIZE = GROUP_THREADS * VECS_PER_THREAD * VEC_SIZE;
  static constexpr int PER_WORD = 4 / sizeof(In), WORDS = INPUT_ALIGNED ? 4 : 1;
  struct alignas(4 * WORDS) Words {
    u32 at[WORDS];
  };

  __device__ static int column(int vector) { return (vector * GROUP_THREADS + threadIdx.x % GROUP_THREADS) * VEC_SIZE; }
  __device__ int valid_columns(i64 start) const { return minimum<i64>(length - start, TILE_SIZE); }

  __device__ static AbsBits amax(u32 word) {
    return maximum(abs_bits(unpack<In>(word, 0)), abs_bits(unpack<In>(word, PER_WORD - 1)));
  }

  __device__ void load(i64 start) {
    const int valid = valid_columns(start);
#pragma unroll
    for (int i = 0; i < VECS_PER_THREAD; ++i) {
      vectors[i] = {};
      if (column(i) >= valid) continue;
      if constexpr (INPUT_ALIGNED)
        vectors[i] = *reinterpret_cast<const Words*>(data + start + column(i));
      else
        memcpy(&vectors[i], data + (start + column(i)) * stride, sizeof(In));
    }
  }

  const In* data;
  i64 stride, length;
  Words vectors[VECS_PER_THREAD];
};
