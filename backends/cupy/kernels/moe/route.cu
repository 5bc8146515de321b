// Top-k routing, with a warp for each token. Lane i holds experts i, i + 32 and so on in registers, and each round of
// the selection is two warp-wide reductions.
#include "common/warp.cuh"
#include "ptx/convert.cuh"
#include "ptx/pdl.cuh"

struct Arguments {
  View<const Logit, 2> logits;
  View<const Bias, 1> bias;
  int* ids;
  float* weights;
  i64 tokens, top_k, top_groups, normalize;
  double scale, smallest_sum;
};

constexpr int PER_LANE = ceil_div(EXPERTS, 32), GROUP_SIZE = EXPERTS / GROUPS;

// A Rank is an unsigned integer that orders as its float does, with NaN as -inf. No float has the rank EXCLUDED.
using Rank = u32;
constexpr Rank EXCLUDED = 0;

__device__ inline Rank rank_of(float key) {
  const u32 bits = key != key ? 0xff800000 : key == 0 ? 0 : __float_as_uint(key);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}
__device__ inline float key_of(Rank rank) { return __uint_as_float(rank >> 31 ? rank & 0x7fffffff : ~rank); }

__device__ inline int expert_at(int slot) { return 32 * slot + lane_id(); }

__device__ void softmax(float (&scores)[PER_LANE]) {
  Rank highest = EXCLUDED;
#pragma unroll
  for (int slot = 0; slot < PER_LANE; ++slot)
    if (expert_at(slot) < EXPERTS) highest = maximum(highest, rank_of(scores[slot]));
  const float largest = key_of(warp_reduce_max<32>(highest));
  float sum = 0;
#pragma unroll
  for (int slot = 0; slot < PER_LANE; ++slot)
    sum += scores[slot] = expert_at(slot) < EXPERTS ? expf(scores[slot] - largest) : 0;
  sum = warp_reduce_sum(sum);
#pragma unroll
  for (float& score : scores) score /= sum;
}

// Group-limited routing: a group scores the sum of its two best, and the experts of all but the best groups drop out.
__device__ void keep_best_groups(Rank (&ranks)[PER_LANE], int top_groups) {
  __shared__ Rank of_warps[WARPS][GROUPS][GROUP_SIZE + 1];  // The last column holds the group's own rank.
  auto& groups = of_warps[warp_id()];
#pragma unroll
  for (int slot = 0; slot < PER_LANE; ++slot)
    if (const int expert = expert_at(slot); expert < EXPERTS)
      groups[expert / GROUP_SIZE][expert % GROUP_SIZE] = ranks[slot];
  __syncwarp();
  for (int group = lane_id(); group < GROUPS; group += 32) {
    Rank first = EXCLUDED, second = EXCLUDED;
    for (int i = 0; i < GROUP_SIZE; ++i) {
      second = maximum(second, minimum(first, groups[group][i]));
      first = maximum(first, groups[group][i]);
    }
    groups[group][GROUP_SIZE] = GROUP_SIZE == 1 ? first : rank_of(key_of(first) + key_of(second));
  }
  __syncwarp();
#pragma unroll
  for (int slot = 0; slot < PER_LANE; ++slot) {
    const int own = minimum(expert_at(slot), EXPERTS - 1) / GROUP_SIZE;
    int better = 0;
    for (int other = 0; other < GROUPS; ++other)
      better += groups[other][GROUP_SIZE] + (other < own) > groups[own][GROUP_SIZE];  // The lower index wins a tie.
    if (better >= top_groups) ranks[slot] = EXCLUDED;
  }
}

// Returns the best expert that is left, or the lowest of several, and excludes it.
__device__ int take_best(Rank (&ranks)[PER_LANE]) {
  Rank best = EXCLUDED;
  u32 own = 0;
#pragma unroll
  for (int slot = 0; slot < PER_LANE; ++slot)
    if (ranks[slot] > best) best = ranks[slot], own = expert_at(slot);
  const bool ties = warp_reduce_max<32>(best) == best;
  const int chosen = ~warp_reduce_max<32>(ties ? ~own : 0);
#pragma unroll
  for (int slot = 0; slot < PER_LANE; ++slot)
    if (expert_at(slot) == chosen) ranks[slot] = EXCLUDED;
  return chosen;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) route(const __grid_constant__ Arguments args) {
  const i64 token = i64(blockIdx.x) * WARPS + warp_id();
  pdl_wait();
  if (token >= args.tokens) return;

  float scores[PER_LANE], biases[PER_LANE];
#pragma unroll
  for (int slot = 0; slot < PER_LANE; ++slot) {
    const int expert = minimum(expert_at(slot), EXPERTS - 1);
    scores[slot] = to_float(args.logits.at(token, expert));
    biases[slot] = args.bias.data ? to_float(args.bias.at(expert)) : 0;
    if (!SOFTMAX) scores[slot] = 1 / (1 + expf(-scores[slot]));
  }
  if constexpr (SOFTMAX) softmax(scores);

  Rank ranks[PER_LANE];
  int places[PER_LANE];
#pragma unroll
  for (int slot = 0; slot < PER_LANE; ++slot) {
    ranks[slot] = expert_at(slot) < EXPERTS ? rank_of(scores[slot] + biases[slot]) : EXCLUDED;
    places[slot] = -1;
  }
  if constexpr (GROUPS > 1) keep_best_groups(ranks, args.top_groups);

  float sum = 0;
#pragma unroll 1
  for (int place = 0; place < int(args.top_k); ++place) {
    const int chosen = take_best(ranks);
#pragma unroll
    for (int slot = 0; slot < PER_LANE; ++slot)
      if (expert_at(slot) == chosen) places[slot] = place, sum += scores[slot];
  }
  const float divisor = args.normalize ? maximum(float(args.smallest_sum), warp_reduce_sum(sum)) : 1;
#pragma unroll
  for (int slot = 0; slot < PER_LANE; ++slot)
    if (places[slot] >= 0) {
      args.ids[token * args.top_k + places[slot]] = expert_at(slot);
      args.weights[token * args.top_k + places[slot]] = scores[slot] / divisor * float(args.scale);
    }
}
