// Ragged prefill and wide heads without tensor cores, for what hopper/flash_attention.cu does not serve: float32, and
// other GPUs. Triton's kernel is faster there, so this one runs only without Triton or when this backend is forced.
//
// A warp takes up to HEADS heads of one token that share a KV head, and its lanes share out the columns. It goes
// through the token's keys one at a time, with an online softmax in base 2.
#include "attention/base2.cuh"
#include "attention/query_starts.cuh"
#include "common/warp.cuh"
#include "ptx/convert.cuh"
#include "ptx/pdl.cuh"

constexpr int KEY_STEPS = ceil_div(HEAD_DIM, 32), VALUE_STEPS = ceil_div(VALUE_DIM, 32);

struct Arguments {
  QueryStarts query_starts;
  View<const Query, 4> query;  // Its second index counts all the query tokens, not those of one sequence.
  View<const Cached, 4> keys, values;
  View<const KeyScale, 3> key_scales;
  View<const ValueScale, 3> value_scales;
  View<const Page, 2> block_table;
  View<const Slope, 1> slopes;
  View<const Length, 1> lengths;
  View<const Sink, 1> sinks;
  Out* out;
  float* lse;
  i64 kv_heads, gqa_ratio, pages, page_size, capacity, window;
  double scale, softcap, v_factor;
};

struct Row {
  float query[KEY_STEPS] = {}, out[VALUE_STEPS] = {};
  float slope = 0, row_max = LOWEST, row_sum = 0;
};

__device__ inline float to_float(Int8 x) { return x; }

// Loads this lane's columns of one row, and zeros past its end.
template <int WIDTH, class T, int STEPS>
__device__ void load_columns(float (&to)[STEPS], const View<const T, 4>& view, i64 outer, i64 middle, i64 head) {
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int column = 32 * step + lane_id();
    to[step] = column < WIDTH ? to_float(view.at(outer, middle, head, column)) : 0;
  }
}

__device__ void attend_to_key(const Arguments& args, Row (&rows)[HEADS], int sequence, int kv_head, int key,
                              int distance) {
  const bool paged = args.block_table.data;
  const u32 page_size = args.page_size, offset = paged ? key % page_size : key;
  const u32 page = paged ? minimum<u32>(args.block_table.at(sequence, key / page_size), args.pages - 1) : sequence;
  auto scale_in = [&](const auto& scales) { return scales.data ? to_float(scales.at(page, offset, kv_head)) : 1; };
  const float key_scale = float(args.scale) * scale_in(args.key_scales), value_scale = scale_in(args.value_scales);
  float keys[KEY_STEPS], values[VALUE_STEPS];
  load_columns<HEAD_DIM>(keys, args.keys, page, offset, kv_head);
  load_columns<VALUE_DIM>(values, args.values, page, offset, kv_head);
#pragma unroll
  for (Row& row : rows) {
    float logit = 0;
#pragma unroll
    for (int step = 0; step < KEY_STEPS; ++step) logit += row.query[step] * keys[step];
    logit = warp_reduce_sum(logit) * key_scale;
    if (const float cap = args.softcap; cap > 0) logit = cap * tanhf(logit / cap);
    logit = (logit - row.slope * distance) * LOG2_E;
    const float row_max = fmaxf(row.row_max, logit);
    const float correction = exp2_approx(row.row_max - row_max), prob = exp2_approx(logit - row_max);
    row.row_max = row_max;
    row.row_sum = row.row_sum * correction + prob;
#pragma unroll
    for (int step = 0; step < VALUE_STEPS; ++step)
      row.out[step] = row.out[step] * correction + prob * value_scale * values[step];
  }
}

__device__ void store_row(const Arguments& args, const Row& row, i64 index) {
  const float factor = row.row_sum == 0 ? 0 : float(args.v_factor) / row.row_sum;
#pragma unroll
  for (int step = 0; step < VALUE_STEPS; ++step)
    if (const int column = 32 * step + lane_id(); column < VALUE_DIM)
      args.out[index * VALUE_DIM + column] = from_float<Out>(row.out[step] * factor);
  if (args.lse && lane_id() == 0) args.lse[index] = (row.row_max + log2f(row.row_sum)) * LN_2;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) simt_attention(const __grid_constant__ Arguments args) {
  pdl_wait();
  const u32 warp = blockIdx.x * WARPS + warp_id(), ratio = args.gqa_ratio, kv_heads = args.kv_heads;
  const u32 groups = ceil_div<u32>(ratio, HEADS), kv_head = warp / groups % kv_heads;
  const int token = warp / groups / kv_heads;
  if (token >= args.query_starts.tokens) return;
  // Rows past the KV head's last query head repeat it, and store the same result.
  auto head_of = [&](int row) { return kv_head * ratio + minimum(warp % groups * HEADS + row, ratio - 1); };
  Row rows[HEADS];
  if (const int sequence = args.query_starts.sequence_of(token); sequence >= 0) {
#pragma unroll
    for (int i = 0; i < HEADS; ++i) {
      load_columns<HEAD_DIM>(rows[i].query, args.query, sequence, token, head_of(i));
      if (args.slopes.data) rows[i].slope = to_float(args.slopes.at(head_of(i)));
      if (args.sinks.data) {
        const float sink = to_float(args.sinks.at(head_of(i))) * LOG2_E;
        rows[i].row_max = fmaxf(sink, LOWEST), rows[i].row_sum = exp2_approx(sink - rows[i].row_max);
      }
    }
    const int length = clamp<i64>(args.lengths.at(sequence), 0, args.capacity);
    const int position = length - (args.query_starts.at(sequence + 1) - token);
    for (int key = maximum(position + 1 - int(args.window), 0); key <= position; ++key)
      attend_to_key(args, rows, sequence, kv_head, key, position - key);
  }
#pragma unroll
  for (int i = 0; i < HEADS; ++i) store_row(args, rows[i], i64(token) * kv_heads * ratio + head_of(i));
}
