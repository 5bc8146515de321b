// The split-KV combine, which merges a row's partial outputs by their LSE: first across a query tile's warps, and then
// across the sequence's splits.
//
// Splits are reduced in a tree with FAN_IN children to a node. The last child to arrive merges the node, always in the
// same order, so the result is deterministic. It then goes on to the next level under the first child's index.
#pragma once
#include "attention/arrival_counter.cuh"
#include "attention/base2.cuh"
#include "attention/kv_split.cuh"

class Combiner {
 public:
  __device__ Combiner(const Arguments& args, const TileCoord& coord, const KvSplit& split)
      : args(args), coord(coord), split(split) {}

  // Prefetches the workspace, which streaming the KV cache has long since evicted from L2.
  __device__ void prefetch() const {
    if (split.num_splits == 1 || thread_in_tile() >= coord.rows) return;
    prefetch_l2(slot(split.index)[lane_id()].lse);
    prefetch_l2(counter(node_of(split.index, 0)));
  }

  // Each warp's ROWS partial rows lie `warp_bytes` after those of the warp before it.
  __device__ void run(const PartialRow* warp_partials, u32 warp_bytes, bool& is_last) const {
    Node node = node_of(split.index, 0);
    ArrivalCounter arrivals(counter(node));
    sync_tile_warps();
    merge<TILE_WARPS>(warp_partials, warp_bytes, TILE_WARPS, 0, node);
    while (node.children > 1 && arrivals.arrive(node.children, is_last)) {
      const Node complete = node;
      node = node_of(complete.first, complete.level + 1);
      arrivals = ArrivalCounter(counter(node));
      const u32 stride_bytes = complete.stride() * ROWS * sizeof(PartialRow);
      if (complete.children == 2)
        merge<2>(slot(complete.first), stride_bytes, 2, complete.level, node);
      else
        merge<FAN_IN>(slot(complete.first), stride_bytes, complete.children, complete.level, node);
    }
    sync_tile_warps();
  }

 private:
  using Columns = Vector<float, 4>;
  static constexpr u32 LOG2_FAN_IN = 4, FAN_IN = 1 << LOG2_FAN_IN;

  // A node's children are the splits `first`, `first + stride()` and so on, of which these warps supply `own`. A node
  // with one child stands for the finished row.
  struct Node {
    u32 level, own, first, children;
    __device__ u32 stride() const { return 1 << LOG2_FAN_IN * level; }
  };

  // Returns the lowest node, from this level up, in which `own` has a sibling.
  __device__ Node node_of(u32 own, u32 level) const {
    for (Node node{level, own}; node.stride() < split.num_splits; ++node.level) {
      node.first = own & -(node.stride() * FAN_IN);
      node.children = minimum(((split.num_splits - 1 - node.first) >> LOG2_FAN_IN * node.level) + 1, FAN_IN);
      if (node.children > 1) return node;
    }
    return {0, 0, 0, 1};
  }

  // These index the workspace from the sequence's first worker. Two sequences have at most one worker in common, so
  // their slots do not overlap. A node uses its second child's counter, as no worker is the second child of two nodes.
  __device__ u32 base_index() const { return coord.tile * u32(args.workers) + coord.worker - split.index; }
  __device__ PartialRow* slot(u32 index) const { return args.partials + (2 * base_index() + index) * ROWS; }
  __device__ u64* counter(const Node& node) const {
    return node.children > 1 ? args.counters() + base_index() + node.first + node.stride() : nullptr;
  }

  // A thread takes four columns of a row. It loads every partial before it uses any, so they cost one round trip to L2.
  template <int MAX_COUNT>
  __device__ void merge(const PartialRow* partials, u32 stride_bytes, u32 count, u32 level, const Node& next) const {
#pragma unroll 1
    for (u32 task = thread_in_tile(); task < coord.rows * (PADDED_DIM / 4); task += 32 * TILE_WARPS) {
      const u32 row = task / (PADDED_DIM / 4), d = task % (PADDED_DIM / 4) * 4;
      float lses[MAX_COUNT], max_lse = LOWEST, total = 0;
      Columns outs[MAX_COUNT], acc = {};
#pragma unroll
      for (int i = 0; i < MAX_COUNT; ++i) {
        const PartialRow& partial =
            *reinterpret_cast<const PartialRow*>(reinterpret_cast<const u8*>(partials + row) + i * stride_bytes);
        lses[i] = i < count ? partial.lse[level] : minus_infinity();
        outs[i] = i < count ? Columns::load(partial.out, 1, d) : Columns{};
      }
      for (const float each : lses) max_lse = fmaxf(max_lse, each);
#pragma unroll
      for (int i = 0; i < MAX_COUNT; ++i) {
        const float weight = exp2_approx(lses[i] - max_lse);
        total += weight;
        for (int j = 0; j < 4; ++j) acc.at[j] += weight * outs[i].at[j];
      }
      for (float& each : acc.at) each *= total == 0 ? 0 : __fdividef(1, total);
      store(row, d, acc, max_lse + __log2f(total), next);
    }
  }

  // Stores to the workspace if another level follows, and otherwise to the result.
  __device__ void store(u32 row, u32 d, const Columns& out, float lse, const Node& next) const {
    if (next.children > 1) {
      PartialRow& partial = slot(next.own)[row];
      out.store(partial.out + d);
      if (d == 0) partial.lse[next.level] = lse;
      return;
    }
    const i64 out_row = (split.sequence * args.tokens + coord.token(row)) * args.kv_heads * GQA_RATIO + coord.head(row);
    constexpr int VEC_SIZE = OUT_ALIGNED ? 4 : 1;
#pragma unroll
    for (int first = 0; first < 4; first += VEC_SIZE) {
      Vector<Out, VEC_SIZE> vector;
      for (int j = 0; j < VEC_SIZE; ++j) vector.at[j] = from_float<Out>(out.at[first + j]);
      if (d + first < HEAD_DIM) vector.store(args.out + out_row * HEAD_DIM + d + first);
    }
    if (args.lse && d == 0) args.lse[out_row] = lse * LN_2;
  }

  const Arguments& args;
  const TileCoord& coord;
  const KvSplit& split;
};
