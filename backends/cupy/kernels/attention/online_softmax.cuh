// Online softmax: one warp's running attention over a KV split, a KV tile at a time. Logits are in base 2.
//
// Of each 8 query rows, a lane holds rows 2 lane_in_quad and 2 lane_in_quad + 1. Of their logits, it holds those of the
// keys quad_id + 8 i.
#pragma once
#include "attention/combine.cuh"
#include "attention/fragments.cuh"

class OnlineSoftmax {
 public:
  __device__ OnlineSoftmax(const Arguments& args, const TileCoord& coord, const KvSplit& split)
      : args(args), split(split) {
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) queries[tile].load(args, coord, split.sequence, 8 * tile);
    const bool has_sinks = SINKS && split.index == 0 && warp_id() % TILE_WARPS == 0;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const float scale = SOFTCAP ? float(args.scale) / float(args.softcap) : float(args.scale) * LOG2_E;
      const float prescale = CACHE_8BIT ? __shfl_sync(FULL_MASK, queries[r / 2].prescale, row(r) % 8 * 4) : 1;
      const u32 head = coord.head(row(r));
      const float sink = has_sinks ? to_float(args.sinks.at(head)) * LOG2_E : minus_infinity();
      rows[r].scale = __fdividef(scale, prescale);
      rows[r].slope = ALIBI ? to_float(args.slopes.at(head)) * LOG2_E : 0;
      rows[r].later_tokens = args.tokens - 1 - coord.token(row(r));
      rows[r].row_max = fmaxf(sink, LOWEST);
      rows[r].row_sum = SINKS && quad_id() == 0 ? rows[r].prob(sink) : 0;
    }
  }

  __device__ void update(const KvTile& kv, Count first_key) {
    Logits logits;
    compute_logits(logits, kv, minimum<Count>(split.length - 1 - first_key, 1 << 30));
    float value_scales[LANE_KEYS];
#pragma unroll
    for (int k = 0; k < LANE_KEYS; ++k) value_scales[k] = VALUE_SCALES ? kv.value_scales[key(k)] : 1;
    rescale(logits, value_scales);

    Pack<Operand> probs[LANE_KEYS][ROW_TILES];
#pragma unroll
    for (int k = 0; k < LANE_KEYS; ++k)
#pragma unroll
      for (int r = 0; r < LANE_ROWS; r += 2) {
        const float x = rows[r].prob(logits[k][r]), y = rows[r + 1].prob(logits[k][r + 1]);
        rows[r].row_sum += x;
        rows[r + 1].row_sum += y;
        probs[k][r / 2] = transpose(pack<Operand>(x * value_scales[k], y * value_scales[k]));
      }
#pragma unroll
    for (int k = 0; k < LANE_KEYS; k += 2)
#pragma unroll
      for (int step = 0; step < STEPS; step += 2) {
        const FragmentPair values = value_fragments(kv.rows, 8 * k, 16 * step);
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i)
          mma(acc_o[i / 2][step + i % 2], values.at[i % 2], probs[k][i / 2], probs[k + 1][i / 2]);
      }
  }

  __device__ void finalize(PartialRow* partials) const {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      float row_sum = rows[r].row_sum;
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) row_sum += __shfl_xor_sync(FULL_MASK, row_sum, distance);
      const float factor = row_sum == 0 ? 0 : __fdividef(args.v_factor, row_sum);
      PartialRow& partial = partials[row(r)];
      if (quad_id() == 0) partial.lse[0] = rows[r].row_max + (__log2f(row_sum) - MAX_OFFSET);
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i)
        partial.out[i / 2 * 16 + value_column(i % 2)] = acc_o[r / 2][i / 2][i % 2 * 2 + r % 2] * factor;
    }
  }

 private:
  static constexpr int LANE_ROWS = 2 * ROW_TILES, LANE_KEYS = KEYS / 8;
  using Logits = float[LANE_KEYS][LANE_ROWS];

  // The largest unnormalized probability is 2^MAX_OFFSET rather than 1, so that fp16 keeps the small ones, of which a
  // long context has many.
  static constexpr float MAX_OFFSET = IS_FP16<Operand> ? 14 : 0;

  struct Row {
    float scale, slope;
    int later_tokens;
    float row_max, row_sum;  // Until `finalize`, the sum covers this lane's keys alone.

    __device__ float prob(float logit) const { return exp2_approx(logit - row_max + MAX_OFFSET); }
  };

  __device__ static int row(int r) { return r / 2 * 8 + 2 * lane_in_quad() + r % 2; }
  __device__ static int key(int k) { return 8 * k + quad_id(); }

  // Computes the scaled and masked logits. `behind` is the distance from the sequence's last key to the tile's first.
  __device__ void compute_logits(Logits& logits, const KvTile& kv, int behind) const {
    float acc_s[KEYS / 16][ROW_TILES][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step += 2)
#pragma unroll
      for (int k = 0; k < KEYS / 16; ++k) {
        const FragmentPair keys = key_fragments(kv.rows, 16 * k, 16 * step);
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i) {
          const auto& query = queries[i / 2].at[step + i % 2];
          mma(acc_s[k][i / 2], keys.at[i % 2], query[0], query[1]);
        }
      }
#pragma unroll
    for (int k = 0; k < LANE_KEYS; ++k)
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        const int distance = behind - key(k) - rows[r].later_tokens;
        float logit = acc_s[k / 2][r / 2][k % 2 * 2 + r % 2] * rows[r].scale;
        if (KEY_SCALES) logit *= kv.key_scales[key(k)];
        if (SOFTCAP) logit = float(args.softcap) * LOG2_E * tanhf(logit);
        if (ALIBI) logit -= rows[r].slope * distance;
        // A negative distance wraps round, so one comparison is both the causal and the sliding-window mask.
        logits[k][r] = u32(distance) < u32(args.window) ? logit : minus_infinity();
      }
  }

  // Updates each row's running maximum, and rescales its sum and its accumulators. What must fit an mma operand is a
  // probability times its value's scale, so that is what the maximum bounds.
  __device__ void rescale(const Logits& logits, const float (&value_scales)[LANE_KEYS]) {
    float new_max[LANE_ROWS];
    bool rises = false;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      new_max[r] = rows[r].row_max;
#pragma unroll
      for (int k = 0; k < LANE_KEYS; ++k) {
        const float log_scale = VALUE_SCALES ? __log2f(fmaxf(fabsf(value_scales[k]), 0x1p-90f)) : 0;
        new_max[r] = fmaxf(new_max[r], logits[k][r] + log_scale);
      }
      rises |= new_max[r] > rows[r].row_max;
    }
    if (!__any_sync(FULL_MASK, rises)) return;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        new_max[r] = fmaxf(new_max[r], __shfl_xor_sync(FULL_MASK, new_max[r], distance));
      const float correction = exp2_approx(rows[r].row_max - new_max[r]);
      rows[r].row_max = new_max[r];
      rows[r].row_sum *= correction;
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) acc_o[r / 2][i / 2][i % 2 * 2 + r % 2] *= correction;
    }
  }

  const Arguments& args;
  const KvSplit& split;
  QueryFragments queries[ROW_TILES];
  Row rows[LANE_ROWS];
  float acc_o[ROW_TILES][STEPS][4] = {};
};
