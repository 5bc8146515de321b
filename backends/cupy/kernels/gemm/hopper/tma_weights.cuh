// A pipeline stage of prepacked weights (fragment_layout.py) that TMA loads: TILES tiles of 16 rows by COLUMNS columns.
#pragma once
#include "gemm/formats/all.cuh"
#include "ptx/tma.cuh"

// The descriptor of a tensor that the format does not have is never used.
struct WeightMaps {
  const TensorMap &codes, &scales, &zeros;
};

// An array that only some formats have. For the others it takes one byte.
template <bool PRESENT, class Array> struct Optional {
  static constexpr u32 BYTES = sizeof(Array);
  Array at;
};
template <class Array> struct Optional<false, Array> {
  static constexpr u32 BYTES = 0;
};

template <class Format, int TILES, int COLUMNS> struct alignas(128) TmaWeights {
  using Groups = StageGroups<COLUMNS>;
  using Scales = Vector<typename Format::Scale, 2>;
  // A tile's codes come in parts of 16 bytes a lane, each of which has PART_K columns.
  static constexpr int PART_K = 256 / Format::BITS;

  uint4 words[TILES][COLUMNS / PART_K][32];
  Optional<Format::HAS_SCALES, Scales[TILES][Groups::COUNT][8]> scales;
  alignas(Format::HAS_ZEROS ? 128 : 1) Optional<Format::HAS_ZEROS, u16[TILES][Groups::COUNT][8]> zeros;

  static constexpr u32 BYTES = sizeof(words) + decltype(scales)::BYTES + decltype(zeros)::BYTES;

  // One thread calls this, after it has told `full` to expect BYTES.
  template <bool STREAMING = false> __device__ void load(WeightMaps maps, Mbarrier& full, int first_tile, u32 k) {
    maps.codes.load<1, STREAMING>(words, full, first_tile, k / PART_K, 0);
    if constexpr (Format::HAS_SCALES) maps.scales.load<1>(&scales, full, first_tile, k / GROUP_WIDTH, 0);
    if constexpr (Format::HAS_ZEROS) maps.zeros.load<1>(&zeros, full, first_tile, k / GROUP_WIDTH, 0);
  }

  __device__ static void prefetch(WeightMaps maps, int first_tile, u32 k) {
    maps.codes.prefetch(first_tile, k / PART_K, 0);
    if constexpr (Format::HAS_SCALES) maps.scales.prefetch(first_tile, k / GROUP_WIDTH, 0);
    if constexpr (Format::HAS_ZEROS) maps.zeros.prefetch(first_tile, k / GROUP_WIDTH, 0);
  }

  // In these two, `offset` counts columns from the start of the stage.

  template <class T> __device__ Codes codes(int tile, int offset) const {
    auto words_of = [&](u32 lane, int part) { return words[tile][offset / 64 * (64 / PART_K) + part][lane]; };
    return Format::template fragment_codes<T>(words_of);
  }

  __device__ GroupScales<Format> group(int tile, int stage_start, int offset) const {
    const u32 index = Groups::index(stage_start, offset);
    u32 two_zeros = 0;
    Scales two_scales = {};
    if constexpr (Format::HAS_ZEROS) two_zeros = zeros.at[tile][index][quad_id()];
    if constexpr (Format::HAS_SCALES) two_scales = scales.at[tile][index][quad_id()];
    return {{two_scales.at[0], two_scales.at[1]}, {two_zeros & 0xff, two_zeros >> 8}};
  }
};
