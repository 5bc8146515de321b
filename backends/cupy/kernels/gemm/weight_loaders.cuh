// The weight loaders of a multistage mixed-input GEMM, one for each layout. They copy OUTPUTS rows by STAGE_K columns
// into a pipeline stage with cp.async, and then give a lane its `Codes` and its `GroupScales` for one tile of 16 rows.
//
// A loader covers `outputs` rows from `first_output`, up to column `last_k`. In `codes` and `group`, `offset` counts
// columns from the start of the stage. `KernelFormat.stage_bytes` in weight_formats.py computes the size of a Stage.
#pragma once
#include "gemm/formats/all.cuh"
#include "gemm/tile_loader.cuh"

// This reads the plain row-major layout. COPY_BYTES is what the rows of its codes allow (common/tile.cuh).
template <class Format, class T, int OUTPUTS, int STAGE_K, int THREADS, int COPY_BYTES> struct PlainWeights {
  using Word = typename Format::Word;
  using Scale = typename Format::Scale;
  static constexpr int PER_WORD = 8 * sizeof(Word) / Format::BITS;
  using CodeLoader = TileLoader<Word, OUTPUTS, STAGE_K / PER_WORD, COPY_BYTES, THREADS>;
  struct Stage {
    typename CodeLoader::SmemTile codes;
  };

  CodeLoader code_loader;
  const Select<Format::BYTE_SCALES, u8, Scale>* scales;
  const u8* zeros;
  int rows, groups;

  __device__ PlainWeights(const WeightViews<Format>& w, i64 first_output, int outputs, int last_k)
      : code_loader({reinterpret_cast<const Word*>(w.codes.data), {w.codes.stride[0], w.codes.stride[1]}}, first_output,
                    outputs, ceil_div(last_k, PER_WORD)),
        scales(reinterpret_cast<decltype(scales)>(w.scales.data) + first_output * w.groups),
        zeros(Format::HAS_ZEROS ? w.zeros.data + first_output * w.groups : nullptr), rows(outputs), groups(w.groups) {}

  __device__ void prefetch(u32 k) const { code_loader.prefetch_first(k / PER_WORD); }

  __device__ void load(Stage& stage, u32 k) const { code_loader.load(stage.codes, k / PER_WORD); }

  __device__ Codes codes(const Stage& stage, int tile, int offset) const {
    using Two = Select<Format::BITS == 4, u8, u16>;
    constexpr int WORDS = 8 / PER_WORD;  // These hold the eight columns of a quad.
    Codes codes;
#pragma unroll
    for (int step = 0; step < 4; ++step)
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const int row = 16 * tile + quad_id() + m % 2 * 8, first_word = offset / PER_WORD + 2 * WORDS * step;
        if constexpr (sizeof(T) > 1) {
          const u32 byte = stage.codes.offset(row, first_word + m / 2 * WORDS) + int(sizeof(Two)) * lane_in_quad();
          codes.at[step][m] = Format::plain_codes(stage.codes.template at<Two>(byte), m % 2);
        } else {  // Only Int4Format takes int8 tokens.
          const u32 four = stage.codes.template at<u16>(stage.codes.offset(row, first_word) + 2 * lane_in_quad());
          codes.at[step][m] = __byte_perm(four, four >> 4, 0x5140);
        }
      }
    return codes;
  }

  // These come straight from global memory, as a row of bytes may start anywhere and cp.async needs alignment. Past the
  // end of a row, where the tokens are zeros, its last scale is repeated.
  __device__ GroupScales<Format> group(const Stage&, int tile, u32 stage_start, int offset) const {
    constexpr int PARTS = Format::BYTE_SCALES ? sizeof(Scale) : 1;
    GroupScales<Format> group = {};
#pragma unroll
    for (int part = 0; part < PARTS * Format::HAS_SCALES; ++part) {
      const int index = minimum<int>((stage_start + offset) / GROUP_WIDTH * PARTS + part, groups - 1);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const i64 i = i64(minimum(16 * tile + quad_id() + 8 * lower, rows - 1)) * groups + index;
        if constexpr (Format::BYTE_SCALES)
          group.scale[lower] |= u32(scales[i]) << 8 * part;
        else
          group.scale[lower] = scales[i];
        if constexpr (Format::HAS_ZEROS) group.zero[lower] = zeros[i];
      }
    }
    return group;
  }
};

// This stands in for the `TileLoader` of a tensor that a format does not have. Its tile still takes a byte.
struct AbsentLoader {
  struct SmemTile {};

  template <class... Ignored> __device__ explicit AbsentLoader(const Ignored&...) {}
  __device__ void prefetch_first(int) const {}
  __device__ void load(SmemTile&, int) const {}
};

// This reads the prepacked layout of fragment_layout.py, in which a row of each tensor is a whole tile. `first_output`
// is a multiple of 16, and every stage starts at a multiple of START columns.
template <class Format, class T, int OUTPUTS, int STAGE_K, int THREADS, int START = STAGE_K> struct FragmentWeights {
  using Scale = typename Format::Scale;
  using Groups = StageGroups<STAGE_K, START>;
  static constexpr int TILES = OUTPUTS / 16, WORDS = Format::BITS / 2;  // A tile's column takes this many words.
  template <class Element, int COLUMNS> using Loader = TileLoader<Element, TILES, COLUMNS, 16, THREADS, false>;
  template <bool PRESENT, class Element>
  using GroupLoader = Select<PRESENT, Loader<Element, 16 * Groups::COUNT>, AbsentLoader>;
  using CodeLoader = Loader<u32, WORDS * STAGE_K>;
  using ScaleLoader = GroupLoader<Format::HAS_SCALES, Scale>;
  using ZeroLoader = GroupLoader<Format::HAS_ZEROS, u8>;
  struct Stage {
    typename CodeLoader::SmemTile codes;
    typename ScaleLoader::SmemTile scales;
    typename ZeroLoader::SmemTile zeros;
  };

  CodeLoader code_loader;
  ScaleLoader scale_loader;
  ZeroLoader zero_loader;

  __device__ FragmentWeights(const WeightViews<Format>& w, i64 first_output, int outputs, int last_k)
      : code_loader(w.codes, first_output / 16, ceil_div(outputs, 16), 64 * WORDS * ceil_div(last_k, 64)),
        scale_loader(w.scales, first_output / 16, ceil_div(outputs, 16), 16 * w.groups),
        zero_loader(w.zeros, first_output / 16, ceil_div(outputs, 16), 16 * w.groups) {}

  __device__ void prefetch(u32 k) const {
    code_loader.prefetch_first(WORDS * k);
    scale_loader.prefetch_first(16 * (k / GROUP_WIDTH));
    zero_loader.prefetch_first(16 * (k / GROUP_WIDTH));
  }

  __device__ void load(Stage& stage, u32 k) const {
    code_loader.load(stage.codes, WORDS * k);
    scale_loader.load(stage.scales, 16 * (k / GROUP_WIDTH));
    zero_loader.load(stage.zeros, 16 * (k / GROUP_WIDTH));
  }

  __device__ Codes codes(const Stage& stage, int tile, int offset) const {
    return Format::template fragment_codes<T>([&](u32 lane, int part) {
      return stage.codes.template at<uint4>(stage.codes.offset(tile, 4 * lane) + 4 * WORDS * offset + 512 * part);
    });
  }

  __device__ GroupScales<Format> group(const Stage& stage, int tile, u32 stage_start, int offset) const {
    const u32 column = Groups::index(stage_start, offset) * 16 + 2 * quad_id();
    Vector<Scale, 2> scales = {};
    u32 zeros = 0;
    if constexpr (Format::HAS_SCALES)
      scales = stage.scales.template at<Vector<Scale, 2>>(stage.scales.offset(tile, column));
    if constexpr (Format::HAS_ZEROS) zeros = stage.zeros.template at<u16>(stage.zeros.offset(tile, column));
    return {{scales.at[0], scales.at[1]}, {zeros & 0xff, zeros >> 8}};
  }
};
