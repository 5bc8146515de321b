// The weight loaders of linear_w4.cu, one for each layout of a 4-bit weight. Both give a lane its `Codes` and its
// `GroupScales` for one tile of 16 rows.
#pragma once
#include "gemm/multistage.cuh"
#include "gemm/w4_dequantize.cuh"

struct WeightViews {
  View<const u32, 2> codes;
  View<const float, 2> scales;
  View<const u8, 2> zeros;
  i64 groups;
};

// This reads the plain row-major layout, in which a byte holds two adjacent columns.
struct PlainWeights {
  using CodeLoader = TileLoader<u32, OUTPUTS, STAGE_K / 8, WEIGHT_COPY_BYTES, THREADS>;
  struct Stage {
    CodeLoader::SmemTile codes;
  };

  CodeLoader code_loader;
  const float* scales;
  const u8* zeros;
  int rows, groups;

  __device__ PlainWeights(const WeightViews& w, const BlockTile& tile)
      : code_loader(w.codes, tile.first_output, tile.outputs, ceil_div(tile.last_k, 8)),
        scales(w.scales.data + tile.first_output * w.groups), zeros(w.zeros.data + tile.first_output * w.groups),
        rows(tile.outputs), groups(w.groups) {}

  __device__ void prefetch(u32 k) const { code_loader.prefetch_first(k / 8); }

  __device__ void load(Stage& stage, u32 k) const { code_loader.load(stage.codes, k / 8); }

  __device__ Codes codes(const Stage& stage, int tile, int offset) const {
    Codes codes;
#pragma unroll
    for (int step = 0; step < 4; ++step)
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const int row = 16 * tile + quad_id() + m % 2 * 8, first_word = offset / 8 + 2 * step;
        if constexpr (sizeof(In) > 1) {
          const u32 two = stage.codes.at<u8>(stage.codes.offset(row, first_word + m / 2) + lane_in_quad());
          codes.at[step][m] = two * 0x1001u;
        } else {
          const u32 four = stage.codes.at<u16>(stage.codes.offset(row, first_word) + 2 * lane_in_quad());
          codes.at[step][m] = __byte_perm(four, four >> 4, 0x5140);
        }
      }
    return codes;
  }

  // These come straight from global memory, as a row of zero points may start at any byte and cp.async needs alignment.
  __device__ GroupScales group(const Stage&, int tile, u32 stage_start, int offset) const {
    const int index = minimum<int>((stage_start + offset) / GROUP_WIDTH, groups - 1);
    GroupScales group;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 i = i64(minimum(16 * tile + quad_id() + 8 * half, rows - 1)) * groups + index;
      group.scale[half] = scales[i];
      group.zero[half] = zeros[i];
    }
    return group;
  }
};

// This reads the prepacked layout of fragment_layout.py, in which a row of each tensor is a whole tile.
struct FragmentWeights {
  static constexpr int TILES = OUTPUTS / 16;
  using Groups = StageGroups<STAGE_K, CLUSTER == 1 ? STAGE_K : WARP_K>;
  using CodeLoader = TileLoader<u32, TILES, 2 * STAGE_K, 16, THREADS>;
  using ScaleLoader = TileLoader<float, TILES, 16 * Groups::COUNT, 16, THREADS>;
  using ZeroLoader = TileLoader<u8, TILES, 16 * Groups::COUNT, 16, THREADS>;
  struct Stage {
    CodeLoader::SmemTile codes;
    ScaleLoader::SmemTile scales;
    ZeroLoader::SmemTile zeros;
  };

  CodeLoader code_loader;
  ScaleLoader scale_loader;
  ZeroLoader zero_loader;

  __device__ FragmentWeights(const WeightViews& w, const BlockTile& tile)
      : code_loader(w.codes, tile.first_output / 16, ceil_div(tile.outputs, 16), 128 * ceil_div(tile.last_k, 64)),
        scale_loader(w.scales, tile.first_output / 16, ceil_div(tile.outputs, 16), 16 * w.groups),
        zero_loader(w.zeros, tile.first_output / 16, ceil_div(tile.outputs, 16), 16 * w.groups) {}

  __device__ void prefetch(u32 k) const {
    code_loader.prefetch_first(2 * k);
    scale_loader.prefetch_first(16 * (k / GROUP_WIDTH));
    zero_loader.prefetch_first(16 * (k / GROUP_WIDTH));
  }

  __device__ void load(Stage& stage, u32 k) const {
    code_loader.load(stage.codes, 2 * k);
    scale_loader.load(stage.scales, 16 * (k / GROUP_WIDTH));
    zero_loader.load(stage.zeros, 16 * (k / GROUP_WIDTH));
  }

  __device__ Codes codes(const Stage& stage, int tile, int offset) const {
    auto words_of = [&](u32 lane) { return stage.codes.at<uint4>(stage.codes.offset(tile, 4 * lane) + 8 * offset); };
    return fragment_codes<In>(words_of);
  }

  __device__ GroupScales group(const Stage& stage, int tile, u32 stage_start, int offset) const {
    const u32 column = Groups::index(stage_start, offset) * 16 + 2 * quad_id();
    const float2 scale = stage.scales.at<float2>(stage.scales.offset(tile, column));
    const u32 zeros = stage.zeros.at<u16>(stage.zeros.offset(tile, column));
    return {{scale.x, scale.y}, {zeros & 0xff, zeros >> 8}};
  }
};
