// What a mixed-input GEMM knows of a weight format. A format is a policy that turns a lane's codes and scales into the
// mma's A fragments, and knows nothing of pipelines or epilogues. weight_formats.py describes each to the launchers.
//
// A warp decodes a tile of 16 rows by 64 columns, in four steps of 16 columns. T is the tokens' type. Every lane must
// take part in each call, as a format may shuffle. A format derives from `FormatDefaults`, and has these members:
//
//   BITS                                 the width of a code
//   Word                                 an element of the plain layout's codes
//   Scale                                what a row stores for a group of GROUP_WIDTH columns
//   fragment_codes<T>(words_of)          the `Codes`, where `words_of(lane, part)` loads a lane's 16 bytes of a part
//                                        (fragment_layout.py). 64 columns have BITS / 4 parts.
//   plain_codes(two, lower)              one entry of the `Codes`, from two adjacent codes in the plain layout
//   dequantize<T>(codes, step, group)    the weights, except for their output scale. They are exact if PROMOTION_K<T>
//                                        is 0. Otherwise they are rounded to T, which must be a 16-bit float.
//
// Where PROMOTION_K<T> is not 0, a kernel that can afford it avoids that rounding. It multiplies by `decode<T>(codes,
// step, group)`, which is exact. After every PROMOTION_K<T> columns it adds the partial sums to its accumulators, each
// times `promotion_scale<T>(group, step, lower)`.
#pragma once
#include "common/warp.cuh"
#include "ptx/mma.cuh"

// These are a lane's codes for 64 columns, in the form that their format decodes. Entry i of a step holds the codes of
// Pack i of the A fragment (mma.cuh), which belongs to row `quad_id + 8 (i % 2)`. An int8 mma uses only two entries.
struct Codes {
  u32 at[4][4];
};

// These are the stored scales and zero points of a lane's two rows, in one group. `lower` selects a row.
template <class Format> struct GroupScales {
  typename Format::Scale scale[2];
  u32 zero[2];
};

struct FormatDefaults {
  using Word = u8;
  using Scale = float;
  static constexpr bool HAS_SCALES = true, HAS_ZEROS = false, HAS_OUTPUT_SCALES = false;
  // Whether a Scale is several scales of a byte each, for equal parts of the group.
  static constexpr bool BYTE_SCALES = false;
  // The decoded weights are too small by this power of two. `WeightViews::output_scale` includes it.
  static constexpr float OUTPUT_FACTOR = 1;
  template <class T> static constexpr int PROMOTION_K = 0;
};

// These are a weight's tensors, as `weight_views` in weight_formats.py passes them.
template <class Format> struct WeightViews {
  // In the plain layout the codes are really Words, and BYTE_SCALES are separate bytes.
  View<const u32, 2> codes;
  View<const typename Format::Scale, 2> scales;
  union {  // No format has both.
    View<const u8, 2> zeros;
    const float* output_scales;
  };
  i64 groups;  // A row of `scales` has this many elements for each output.

  // Returns the factor that the epilogue applies to an output's sums.
  __device__ float output_scale(i64 output) const {
    return Format::HAS_OUTPUT_SCALES ? output_scales[output] * Format::OUTPUT_FACTOR : 1;
  }
};

// This many aligned columns, up to 128, are sure to lie in one group.
constexpr int K_PER_SCALE = minimum(GROUP_WIDTH & -GROUP_WIDTH, 128);

// A stage has COLUMNS columns, and starts at a multiple of START. COUNT is the most groups that it can touch, and
// `index` says which of those holds a column.
template <int COLUMNS, int START = COLUMNS> struct StageGroups {
  static constexpr bool NESTED = START % GROUP_WIDTH == 0 || (START == COLUMNS && GROUP_WIDTH % COLUMNS == 0);
  static constexpr int COUNT = NESTED ? ceil_div(COLUMNS, GROUP_WIDTH) : COLUMNS / GROUP_WIDTH + 2;

  __device__ static u32 index(u32 stage_start, int offset) {
    return ((NESTED ? 0 : stage_start % GROUP_WIDTH) + offset) / GROUP_WIDTH;
  }
};

// A kernel that always calls `dequantize` passes each group through this, and multiplies its sums by `factor(lower)`.
// It lets a format bring each row into T's range. It serves one tile of a prepacked weight.
template <class Format, class T> struct RowNormalizer {
  __device__ RowNormalizer(const WeightViews<Format>&, i64 /* tile */) {}
  __device__ GroupScales<Format> normalize(GroupScales<Format> group) const { return group; }
  __device__ float factor(int) const { return 1; }
};

// Returns the fragment whose Pack i is `pack_at(i)`.
template <class T, class PackAt> __device__ Fragment<T> make_fragment(PackAt pack_at) {
  Fragment<T> fragment;
#pragma unroll
  for (int i = 0; i < 4; ++i) fragment.at[i] = pack_at(i);
  return fragment;
}
