// The schedule that schedule_attention.cu writes, and that flash_attention.cu and combine_splits.cu follow.
//
// A row is one head of one query token. A query tile packs up to ROWS rows that share a KV head (GQA packing), so that
// they read its keys once. The schedule does not name KV heads: each of its entries stands for all of them.
#pragma once
#include "attention/query_starts.cuh"
#include "common/warp.cuh"

struct alignas(16) QueryTile {
  int sequence;
  int first_token;  // This is where the sequence begins among all the query tokens.
  int first_row, rows;

  __device__ int token_in_sequence(int row) const { return u32(first_row + row) / GQA_RATIO; }
  __device__ int token(int row) const { return first_token + token_in_sequence(row); }
  __device__ int head(int kv_head, int row) const { return kv_head * GQA_RATIO + u32(first_row + row) % GQA_RATIO; }
};

// This is a query tile with the keys that its rows see, or with one split of those keys.
struct alignas(16) Work {
  QueryTile tile;
  int first_position;  // The sequence's first query token stands at this key.
  int first_key, end_key;
  int partial;  // A split writes its result to this partial. It is -1 if the tile is not split.
};

struct alignas(16) SplitTile {
  QueryTile tile;
  int first_partial, splits;
};

struct alignas(16) ScheduleHeader {
  int works, split_tiles;
  int most_splits, most_rows;  // These are over the split tiles.
  int claimed;                 // The blocks count here the work that they have taken.
};

struct Schedule {
  ScheduleHeader* header;
  Work* works;
  SplitTile* split_tiles;
};

// Each split leaves its normalized output, and its log-sum-exp (LSE) in base 2.
struct Partials {
  float* out;  // [partials, kv_heads, rows, a multiple of 4 columns]
  float* lse;  // [partials, kv_heads, rows]
  i64 rows;
};
