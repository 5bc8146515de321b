// Reading a 4-bit weight in each layout. Both give a lane its `Codes` and its `Group` in one tile of 16 rows.
#pragma once
#include "gemm/multistage.cuh"
#include "gemm/w4_dequantize.cuh"

struct WeightViews {
  View<const u32, 2> codes;
  View<const float, 2> scales;
  View<const u8, 2> zeros;
  i64 groups;
};

// The layout of `W4Weight`, in which a byte holds two neighbouring columns.
struct PlainWeights {
  using CodeFeed = Feed<u32, OUTPUTS, STAGE_K / 8, WEIGHT_COPY_BYTES, THREADS>;
  struct Stage {
    CodeFeed::Target codes;
  };

  CodeFeed code_feed;
  const float* scales;
  const u8* zeros;
  int rows, groups;

  __device__ PlainWeights(const WeightViews& w, const Share& share)
      : code_feed(w.codes, share.first_output, share.outputs, ceil_div(share.last_k, 8)),
        scales(w.scales.data + share.first_output * w.groups), zeros(w.zeros.data + share.first_output * w.groups),
        rows(share.outputs), groups(w.groups) {}

  __device__ void prefetch(u32 k) const { code_feed.prefetch_first(k / 8); }

  __device__ void fill(Stage& stage, u32 k) const { code_feed.fill(stage.codes, k / 8); }

  __device__ Codes codes(const Stage& stage, int tile, int offset) const {
    Codes codes;
#pragma unroll
    for (int step = 0; step < 4; ++step)
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const int row = 16 * tile + quad() + m % 2 * 8, first_word = offset / 8 + 2 * step;
        if constexpr (sizeof(In) > 1) {
          codes.at[step][m] = stage.codes.at<u8>(stage.codes.place(row, first_word + m / 2) + member()) * 0x1001u;
        } else {
          const u32 four = stage.codes.at<u16>(stage.codes.place(row, first_word) + 2 * member());
          codes.at[step][m] = __byte_perm(four, four >> 4, 0x5140);
        }
      }
    return codes;
  }

  // Straight from global memory: a row of zeros starts at any byte, which an asynchronous copy cannot follow.
  __device__ Group group(const Stage&, int tile, u32 stage_start, int offset) const {
    const int index = smaller<int>((stage_start + offset) / GROUP_WIDTH, groups - 1);
    Group group;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 place = i64(smaller(16 * tile + quad() + 8 * half, rows - 1)) * groups + index;
      group.scale[half] = scales[place];
      group.zero[half] = zeros[place];
    }
    return group;
  }
};

// The layout of fragment_layout.py, in which a row of each tensor is a whole tile.
struct FragmentWeights {
  static constexpr int TILES = OUTPUTS / 16;
  using Groups = StageGroups<STAGE_K, CLUSTER == 1 ? STAGE_K : WARP_K>;
  using CodeFeed = Feed<u32, TILES, 2 * STAGE_K, 16, THREADS>;
  using ScaleFeed = Feed<float, TILES, 16 * Groups::COUNT, 16, THREADS>;
  using ZeroFeed = Feed<u8, TILES, 16 * Groups::COUNT, 16, THREADS>;
  struct Stage {
    CodeFeed::Target codes;
    ScaleFeed::Target scales;
    ZeroFeed::Target zeros;
  };

  CodeFeed code_feed;
  ScaleFeed scale_feed;
  ZeroFeed zero_feed;

  __device__ FragmentWeights(const WeightViews& w, const Share& share)
      : code_feed(w.codes, share.first_output / 16, ceil_div(share.outputs, 16), 128 * ceil_div(share.last_k, 64)),
        scale_feed(w.scales, share.first_output / 16, ceil_div(share.outputs, 16), 16 * w.groups),
        zero_feed(w.zeros, share.first_output / 16, ceil_div(share.outputs, 16), 16 * w.groups) {}

  __device__ void prefetch(u32 k) const {
    code_feed.prefetch_first(2 * k);
    scale_feed.prefetch_first(16 * (k / GROUP_WIDTH));
    zero_feed.prefetch_first(16 * (k / GROUP_WIDTH));
  }

  __device__ void fill(Stage& stage, u32 k) const {
    code_feed.fill(stage.codes, 2 * k);
    scale_feed.fill(stage.scales, 16 * (k / GROUP_WIDTH));
    zero_feed.fill(stage.zeros, 16 * (k / GROUP_WIDTH));
  }

  __device__ Codes codes(const Stage& stage, int tile, int offset) const {
    auto words_of = [&](u32 lane) { return stage.codes.at<uint4>(stage.codes.place(tile, 4 * lane) + 8 * offset); };
    return fragment_codes<In>(words_of);
  }

  __device__ Group group(const Stage& stage, int tile, u32 stage_start, int offset) const {
    const u32 column = Groups::index(stage_start, offset) * 16 + 2 * quad();
    const float2 scale = stage.scales.at<float2>(stage.scales.place(tile, column));
    const u32 zeros = stage.zeros.at<u16>(stage.zeros.place(tile, column));
    return {{scale.x, scale.y}, {zeros & 0xff, zeros >> 8}};
  }
};
