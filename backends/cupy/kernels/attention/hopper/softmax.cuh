// Online softmax over wgmma's accumulators, in base 2.
//
// A thread holds two rows, 8 apart. Of every 8 columns it has two, so accumulator i is in row i / 2 % 2.
#pragma once
#include "attention/hopper/storage.cuh"

using Scores = float[KEYS / 2];
using Probs = Fragment<Out>[KEYS / 16];
using Output = float[OUT_COLUMNS / 2];

__device__ inline int row_in_tile(int warp, int half) { return 16 * warp + 8 * half + quad_id(); }

__device__ inline void scale_rows(Output& output, float2 factors) {
#pragma unroll
  for (int i = 0; i < OUT_COLUMNS / 2; ++i) output[i] *= i / 2 % 2 ? factors.y : factors.x;
}

// The accumulators of 16 columns are laid out as the A fragment of the next wgmma.
__device__ inline void to_fragments(const Scores& scores, Probs& probs) {
#pragma unroll
  for (int i = 0; i < KEYS / 4; ++i) probs[i / 4].at[i % 4] = pack<Out>(scores[2 * i], scores[2 * i + 1]);
}

class OnlineSoftmax {
 public:
  // After an `update` that `rescales`, the output so far must be multiplied by the `corrections`.
  bool rescales;
  float2 corrections;

  __device__ OnlineSoftmax(const Arguments& args, const Task& task, int warp) : args(args) {
    scale = SOFTCAP ? float(args.scale) / float(args.softcap) : float(args.scale) * LOG2_E;
    if (KEY_SCALES == HEAD_SCALES) scale *= to_float(args.key_scales.at(0, 0, task.kv_head));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = minimum(row_in_tile(warp, half), task.tile.rows - 1);
      const int position = task.first_position + task.tile.token_in_sequence(row);
      const int first_key = maximum(position + 1 - int(args.window), task.first_key);
      rows[half].first_key = first_key - task.first_tile_key();
      rows[half].keys = maximum(minimum(position + 1, task.end_key) - first_key, 0);
      rows[half].position = position - task.first_tile_key();
      rows[half].slope = ALIBI ? to_float(args.slopes.at(task.tile.head(task.kv_head, row))) * LOG2_E : 0;
    }
  }

  // Turns the scores of the task's next KV tile into unnormalized probabilities.
  __device__ __forceinline__ void update(Scores& scores, const SlotScales& scales) {
    if (!DEFERS_SCALE) to_logits(scores, scales);
    if (__any_sync(FULL_MASK, !rows[0].sees_whole_tile() || !rows[1].sees_whole_tile())) mask(scores);
    update_shifts(scores, scales);
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) {
      scores[i] = exp2_approx(fmaf(scores[i], deferred_scale(), -rows[i / 2 % 2].shift));
      sums[i % 4] += scores[i];
      if (VALUE_SCALES == SLOT_SCALES) scores[i] *= scales.values[column(i)];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half].sum += sums[2 * half] + sums[2 * half + 1];
      rows[half].first_key -= KEYS, rows[half].position -= KEYS;
    }
  }

  // Returns the factor that normalizes a row's output, and gives its LSE.
  __device__ float finalize(int half, float& lse) const {
    float sum = rows[half].sum;
    sum += __shfl_xor_sync(FULL_MASK, sum, 1);
    sum += __shfl_xor_sync(FULL_MASK, sum, 2);
    lse = rows[half].shift + __log2f(sum);
    return sum == 0 ? 0 : __fdividef(1, sum);
  }

 private:
  // Rescaling is conditional, as in FlashAttention-4: a row's shift follows its maximum only when a probability would
  // grow by more than 2^SLACK. In fp16 the largest starts at 2^OFFSET, which keeps the small ones from underflow.
  static constexpr float SLACK = 8, OFFSET = IS_FP16<Out> ? 7 : 0;

  struct Row {
    int first_key, position;  // These count from the next KV tile's first key.
    u32 keys;                 // The row sees this many from `first_key` on.
    float slope;
    float shift = LOWEST, sum = 0;  // The sum is of exp2(logit - shift), over this thread's columns.

    __device__ bool sees_whole_tile() const { return first_key <= 0 && first_key + int(keys) >= KEYS; }
  };

  __device__ static int column(int i) { return i / 4 * 8 + 2 * lane_in_quad() + i % 2; }

  // Where the logits are the scores times a positive number, that product joins the subtraction of the shift.
  __device__ float deferred_scale() const { return DEFERS_SCALE ? scale : 1; }

  __device__ void to_logits(Scores& scores, const SlotScales& scales) const {
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) {
      const Row& row = rows[i / 2 % 2];
      scores[i] *= scale;
      if (KEY_SCALES == SLOT_SCALES) scores[i] *= scales.keys[column(i)];
      if (SOFTCAP) scores[i] = float(args.softcap) * LOG2_E * tanhf(scores[i]);
      if (ALIBI) scores[i] -= row.slope * (float(row.position - column(0)) - (i / 4 * 8 + i % 2));
    }
  }

  // A key before the first wraps round, so one comparison is both the causal and the sliding-window mask.
  __device__ void mask(Scores& scores) const {
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i)
      if (const Row& row = rows[i / 2 % 2]; u32(column(i) - row.first_key) >= row.keys) scores[i] = minus_infinity();
  }

  __device__ __forceinline__ void update_shifts(const Scores& scores, const SlotScales& scales) {
    float maxima[4];
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) {
      float score = scores[i];
      // What must fit fp16 is a probability times its value's scale, so that is what the maximum bounds.
      if (VALUE_SCALES == SLOT_SCALES && IS_FP16<Out>)
        score += __log2f(fmaxf(fabsf(scales.values[column(i)]), 0x1p-90f));
      maxima[i % 4] = i < 4 ? score : fmaxf(maxima[i % 4], score);
    }
    float shifts[2], factors[2] = {1, 1};
#pragma unroll
    for (int half = 0; half < 2; ++half)
      shifts[half] = fmaf(fmaxf(maxima[2 * half], maxima[2 * half + 1]), deferred_scale(), -OFFSET);
    rescales = __any_sync(FULL_MASK, shifts[0] - rows[0].shift > SLACK || shifts[1] - rows[1].shift > SLACK);
    if (rescales) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float shift = fmaxf(shifts[half], rows[half].shift);
        shift = fmaxf(shift, __shfl_xor_sync(FULL_MASK, shift, 1));
        shift = fmaxf(shift, __shfl_xor_sync(FULL_MASK, shift, 2));
        factors[half] = exp2_approx(rows[half].shift - shift);
        rows[half].shift = shift;
        rows[half].sum *= factors[half];
      }
    }
    corrections = {factors[0], factors[1]};
  }

  const Arguments& args;
  float scale;
  Row rows[2];
};
