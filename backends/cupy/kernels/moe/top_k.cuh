// Top-k routing of one token by one warp. Lane i holds experts i, i + 32 and so on in registers, and each round of the
// selection is two warp-wide reductions. Only a block's first ROUTING_WARPS warps may route.
#pragma once
#include "common/warp.cuh"
#include "ptx/convert.cuh"
#include "ptx/pdl.cuh"

struct Routing {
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
  const int bits = __float_as_int(fmaxf(key, __uint_as_float(0xff800000)) + 0.f);  // The addition makes -0 into 0.
  return bits ^ (bits >> 31 | 0x80000000);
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
  const float reciprocal = 1 / warp_reduce_sum(sum);
#pragma unroll
  for (float& score : scores) score *= reciprocal;
}

// Group-limited routing: a group scores the sum of its two best, and the experts of all but the best groups drop out.
__device__ void keep_best_groups(Rank (&ranks)[PER_LANE], int top_groups) {
  __shared__ Rank of_warps[ROUTING_WARPS][GROUPS][GROUP_SIZE + 1];  // The last column holds the group's own rank.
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

// These are a lane's elements of a vector with one for each expert. Past the last expert they repeat its element.
struct ExpertValues {
  float at[PER_LANE];

  // An absent vector reads as zeros.
  template <class T> __device__ explicit ExpertValues(View<const T, 1> vector) {
#pragma unroll
    for (int slot = 0; slot < PER_LANE; ++slot) at[slot] = vector.data ? to_float(vector.at(index(slot))) : 0;
  }

  template <class T> __device__ static void prefetch(View<const T, 1> vector) {
    for (int slot = 0; vector.data && slot < PER_LANE; ++slot) prefetch_l2(&vector.at(index(slot)));
  }

  __device__ static int index(int slot) { return minimum(expert_at(slot), EXPERTS - 1); }
};

__device__ void route_token(const Routing& routing, i64 token, ExpertValues logits, const ExpertValues& biases) {
  float (&scores)[PER_LANE] = logits.at;
  if constexpr (SOFTMAX) softmax(scores);

  Rank ranks[PER_LANE];
  int places[PER_LANE];
#pragma unroll
  for (int slot = 0; slot < PER_LANE; ++slot) {
    if (!SOFTMAX) scores[slot] = 1 / (1 + expf(-scores[slot]));
    ranks[slot] = expert_at(slot) < EXPERTS ? rank_of(scores[slot] + biases.at[slot]) : EXCLUDED;
    places[slot] = -1;
  }
  if constexpr (GROUPS > 1) keep_best_groups(ranks, routing.top_groups);

  float sum = 0;
#pragma unroll 1
  for (int place = 0; place < int(routing.top_k); ++place) {
    const int chosen = take_best(ranks);
#pragma unroll
    for (int slot = 0; slot < PER_LANE; ++slot)
      if (expert_at(slot) == chosen) places[slot] = place, sum += scores[slot];
  }
  const float divisor = routing.normalize ? maximum(float(routing.smallest_sum), warp_reduce_sum(sum)) : 1;
#pragma unroll
  for (int slot = 0; slot < PER_LANE; ++slot)
    if (places[slot] >= 0) {
      routing.ids[token * routing.top_k + places[slot]] = expert_at(slot);
      routing.weights[token * routing.top_k + places[slot]] = scores[slot] / divisor * float(routing.scale);
    }
}
