// One warp's running attention over a stretch, a chunk at a time. Logits are in base 2.
//
// A lane holds two rows of each tile, 2 member and 2 member + 1; of their logits, those of keys quad + 8 i.
#pragma once
#include "attention/combine.cuh"
#include "attention/fragments.cuh"

class OnlineSoftmax {
 public:
  __device__ OnlineSoftmax(const Arguments& args, const Seat& seat, const Stretch& stretch)
      : args(args), stretch(stretch) {
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) queries[tile].load(args, seat, stretch.sequence, 8 * tile);
    const bool has_sinks = SINKS && stretch.part == 0 && warp() % CREW == 0;
#pragma unroll
    for (int r = 0; r < HELD_ROWS; ++r) {
      const float scale = SOFTCAP ? float(args.scale) / float(args.softcap) : float(args.scale) * LOG2_E;
      const float growth = WIDENED ? __shfl_sync(WHOLE_WARP, queries[r / 2].growth, row(r) % 8 * 4) : 1;
      const u32 head = seat.head(row(r));
      const float sink = has_sinks ? to_float(args.sinks.at(head)) * LOG2_E : minus_infinity();
      rows[r].scale = __fdividef(scale, growth);
      rows[r].slope = ALIBI ? to_float(args.slopes.at(head)) * LOG2_E : 0;
      rows[r].later_tokens = args.tokens - 1 - seat.token(row(r));
      rows[r].maximum = fmaxf(sink, LOWEST);
      rows[r].total = SINKS && quad() == 0 ? rows[r].weight(sink) : 0;
    }
  }

  __device__ void add(const Chunk& chunk, Count first_key) {
    Logits logits;
    find_logits(logits, chunk, smaller<Count>(stretch.length - 1 - first_key, 1 << 30));
    float value_scales[HELD_KEYS];
#pragma unroll
    for (int k = 0; k < HELD_KEYS; ++k) value_scales[k] = VALUE_SCALES ? chunk.value_scales[key(k)] : 1;
    raise_maxima(logits, value_scales);

    Pack<Operand> weights[HELD_KEYS][ROW_TILES];
#pragma unroll
    for (int k = 0; k < HELD_KEYS; ++k)
#pragma unroll
      for (int r = 0; r < HELD_ROWS; r += 2) {
        const float x = rows[r].weight(logits[k][r]), y = rows[r + 1].weight(logits[k][r + 1]);
        rows[r].total += x;
        rows[r + 1].total += y;
        weights[k][r / 2] = transpose(pack<Operand>(x * value_scales[k], y * value_scales[k]));
      }
#pragma unroll
    for (int k = 0; k < HELD_KEYS; k += 2)
#pragma unroll
      for (int step = 0; step < STEPS; step += 2) {
        const TwoSteps values = value_steps(chunk.rows, 8 * k, 16 * step);
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i)
          mma(sums[i / 2][step + i % 2], values.at[i % 2], weights[k][i / 2], weights[k + 1][i / 2]);
      }
  }

  __device__ void finish(Part* parts) const {
#pragma unroll
    for (int r = 0; r < HELD_ROWS; ++r) {
      float total = rows[r].total;
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) total += __shfl_xor_sync(WHOLE_WARP, total, distance);
      const float factor = total == 0 ? 0 : __fdividef(args.v_factor, total);
      Part& part = parts[row(r)];
      if (quad() == 0) part.log_weight[0] = rows[r].maximum + (__log2f(total) - LIFT);
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i)
        part.mean[i / 2 * 16 + value_column(i % 2)] = sums[r / 2][i / 2][i % 2 * 2 + r % 2] * factor;
    }
  }

 private:
  static constexpr int HELD_ROWS = 2 * ROW_TILES, HELD_KEYS = KEYS / 8;
  using Logits = float[HELD_KEYS][HELD_ROWS];

  // The largest weight is 2^LIFT, so that fp16 keeps the faint ones, of which a long context has many.
  static constexpr float LIFT = IS_FP16<Operand> ? 14 : 0;

  struct Row {
    float scale, slope;
    int later_tokens;
    float maximum, total;  // The total is of this lane's keys alone, until `finish`.

    __device__ float weight(float logit) const { return power_of_two(logit - maximum + LIFT); }
  };

  __device__ static int row(int r) { return r / 2 * 8 + 2 * member() + r % 2; }
  __device__ static int key(int k) { return 8 * k + quad(); }

  // `behind` is the distance from the sequence's last key to the chunk's first.
  __device__ void find_logits(Logits& logits, const Chunk& chunk, int behind) const {
    float products[KEYS / 16][ROW_TILES][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step += 2)
#pragma unroll
      for (int k = 0; k < KEYS / 16; ++k) {
        const TwoSteps keys = key_steps(chunk.rows, 16 * k, 16 * step);
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i) {
          const auto& query = queries[i / 2].at[step + i % 2];
          mma(products[k][i / 2], keys.at[i % 2], query[0], query[1]);
        }
      }
#pragma unroll
    for (int k = 0; k < HELD_KEYS; ++k)
#pragma unroll
      for (int r = 0; r < HELD_ROWS; ++r) {
        const int distance = behind - key(k) - rows[r].later_tokens;
        float logit = products[k / 2][r / 2][k % 2 * 2 + r % 2] * rows[r].scale;
        if (KEY_SCALES) logit *= chunk.key_scales[key(k)];
        if (SOFTCAP) logit = float(args.softcap) * LOG2_E * tanhf(logit);
        if (ALIBI) logit -= rows[r].slope * distance;
        logits[k][r] = u32(distance) < u32(args.window) ? logit : minus_infinity();  // A negative one wraps round.
      }
  }

  // What must fit an operand is a weight times its value's scale, so that is what a maximum bounds.
  __device__ void raise_maxima(const Logits& logits, const float (&value_scales)[HELD_KEYS]) {
    float highest[HELD_ROWS];
    bool rises = false;
#pragma unroll
    for (int r = 0; r < HELD_ROWS; ++r) {
      highest[r] = rows[r].maximum;
#pragma unroll
      for (int k = 0; k < HELD_KEYS; ++k) {
        const float log_scale = VALUE_SCALES ? __log2f(fmaxf(fabsf(value_scales[k]), 0x1p-90f)) : 0;
        highest[r] = fmaxf(highest[r], logits[k][r] + log_scale);
      }
      rises |= highest[r] > rows[r].maximum;
    }
    if (!__any_sync(WHOLE_WARP, rises)) return;
#pragma unroll
    for (int r = 0; r < HELD_ROWS; ++r) {
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        highest[r] = fmaxf(highest[r], __shfl_xor_sync(WHOLE_WARP, highest[r], distance));
      const float shrink = power_of_two(rows[r].maximum - highest[r]);
      rows[r].maximum = highest[r];
      rows[r].total *= shrink;
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) sums[r / 2][i / 2][i % 2 * 2 + r % 2] *= shrink;
    }
  }

  const Arguments& args;
  const Stretch& stretch;
  QueryTile queries[ROW_TILES];
  Row rows[HELD_ROWS];
  float sums[ROW_TILES][STEPS][4] = {};
};
