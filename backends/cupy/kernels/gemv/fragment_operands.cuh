// The part of a GEMV's `Operands` (gemv.cuh) that streams a prepacked weight (fragment_layout.py) of any `Format`.
#pragma once
#include "gemm/hopper/tma_weights.cuh"
#include "gemv/gemv.cuh"

template <class Format> struct FragmentOperands {
  using Stage = TmaWeights<Format, 1, STAGE_K>;

  WeightViews<Format> views;

  template <class Visit> __device__ void for_each_piece(Stage& stage, u32 tile, u32 k, Visit visit) const {
    const u32 first = k / GROUP_WIDTH, count = minimum<u32>(Stage::Groups::COUNT, ceil_div(K, GROUP_WIDTH) - first);
    visit(stage.words, &views.codes.at(tile, 0) + Format::BITS / 2 * k, 2 * Format::BITS * stage_columns(k));
    if constexpr (Format::HAS_SCALES)
      visit(&stage.scales, &views.scales.at(tile, 0) + 16 * first, 16 * u32(sizeof(typename Format::Scale)) * count);
    if constexpr (Format::HAS_ZEROS) visit(&stage.zeros, &views.zeros.at(tile, 0) + 16 * first, 16 * count);
  }

  __device__ void prefetch_output_scale(u32 output) const {
    if (Format::HAS_OUTPUT_SCALES) prefetch_l2(views.output_scales + output);
  }
  __device__ float output_scale(u32 output) const { return views.output_scale(output); }
};
