// Decode attention. A block takes one part of one sequence for up to 16 query heads that share a KV head, so the cache
// is read once. Its warps take turns at chunks of 16 keys, each through a ring of its own, and meet only at the end.
#include "feed.cuh"
#include "online_softmax.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int WIDTH = 32 * ceil_div(HEAD_DIM, 32);

struct Arguments {
  View<const T, 3> query;
  View<const T, 4> keys, values;
  View<const Length, 1> lengths;
  View<const Page, 2> table;
  T* out;
  float *means, *log_weights;  // See `Splits` in infiniops/planning.py.
  i64 parts, kv_heads, ratio, pages, page_size, capacity;
  double log2_scale;
};

using Softmax = OnlineSoftmax<T, WIDTH>;
using QueryFeed = Feed<T, 16, WIDTH, QUERY_COPY_BYTES, THREADS>;
using CacheTile = Tile<T, 16, WIDTH, CACHE_COPY_BYTES>;

struct Stage {
  CacheTile keys, values;
};

struct Shared {
  QueryFeed::Target queries;
  union {
    Stage ring[STAGES];
    Softmax::Summary summary;
  } warps[WARPS];
};

// Neighbouring blocks take the KV heads of the same tokens, which lie side by side in memory.
struct Share {
  u32 kv_head, first_head, heads, part, sequence;

  __device__ explicit Share(const Arguments& args) {
    const u32 kv_heads = args.kv_heads, ratio = args.ratio, parts = args.parts, head_blocks = ceil_div(ratio, 16u);
    const u32 head_block = blockIdx.x / kv_heads % head_blocks, rest = blockIdx.x / kv_heads / head_blocks;
    kv_head = blockIdx.x % kv_heads;
    first_head = kv_head * ratio + 16 * head_block;
    heads = smaller(ratio - 16 * head_block, 16u);
    part = rest % parts;
    sequence = rest / parts;
  }
};

// Walks a warp's chunks. Lane i follows key i % 16 of each, and looks up its page one chunk ahead.
struct Reader {
  const Arguments& args;
  const Share& share;
  i64 chunk_start, end;
  i64 offset = 0;
  Page page = 0;

  __device__ void look_up() {
    const i64 position = chunk_start + lane() % 16;
    if (position >= end) return;
    const i64 column = position / args.page_size;
    offset = position - column * args.page_size;
    page = args.table.data ? args.table.at(share.sequence, column) : Page(share.sequence);
  }

  __device__ void start_copying(Stage& stage) {
    if (chunk_start < end) {
      copy(stage.keys, args.keys);
      copy(stage.values, args.values);
      chunk_start += 16 * WARPS;
      look_up();
    }
    commit_copies();
  }

  __device__ void copy(CacheTile& tile, const View<const T, 4>& cache) const {
    const int live_keys = smaller<i64>(end - chunk_start, 16);
    const i64 start = clamp<i64>(page, 0, args.pages - 1) * cache.stride[0] + offset * cache.stride[1];
    const i64 column_stride = CACHE_COPY_BYTES ? 1 : cache.stride[3];
    const T* head = cache.data + share.kv_head * cache.stride[2];
    constexpr int ACROSS = smaller(CacheTile::RUNS_PER_ROW & -CacheTile::RUNS_PER_ROW, 8);  // Lanes to a key.
#pragma unroll
    for (int pass = 0; pass < 16; pass += 32 / ACROSS) {
      const int key = pass + lane() / ACROSS;
      const T* from = head + __shfl_sync(WHOLE_WARP, start, key);
#pragma unroll 8
      for (int run = 0; run < CacheTile::RUNS_PER_ROW; run += ACROSS) {
        const int d = (run + lane() % ACROSS) * CacheTile::RUN;
        tile.copy_run(tile.place(key, d), from + d * column_stride, key < live_keys && d < HEAD_DIM);
      }
    }
  }
};

__device__ void merge_warps(const Arguments& args, const Share& share, const Shared& shared) {
  for (u32 i = threadIdx.x; i < share.heads * HEAD_DIM; i += THREADS) {
    const int head = i / HEAD_DIM, d = i % HEAD_DIM;
    float maximum = LOWEST, total = 0, sum = 0;
    for (const auto& each : shared.warps) maximum = fmaxf(maximum, each.summary.maximum[head]);
    for (const auto& each : shared.warps) {
      const float weight = exp2f(each.summary.maximum[head] - maximum);
      total += weight * each.summary.total[head];
      sum += weight * each.summary.sums[head][d];
    }
    const float mean = total == 0 ? 0 : sum / total;
    const i64 row = (share.sequence * args.kv_heads * args.ratio + share.first_head + head) * args.parts + share.part;
    if (args.parts == 1) {
      args.out[row * HEAD_DIM + d] = from_float<T>(mean);
    } else {
      args.means[row * HEAD_DIM + d] = mean;
      if (d == 0) args.log_weights[row] = maximum + log2f(total);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_decode(const __grid_constant__ Arguments args) {
  Shared& shared = shared_as<Shared>();
  Stage* ring = shared.warps[warp()].ring;
  const Share share(args);
  wait_for_previous_kernel();

  const i64 length = clamp<i64>(args.lengths.at(share.sequence), 0, args.capacity);
  QueryFeed(args.query.slice(share.sequence), share.first_head, share.heads, HEAD_DIM).fill(shared.queries, 0);
  commit_copies();

  const i64 part_length = 16 * ceil_div(length, 16 * args.parts);
  const i64 first = share.part * part_length + 16 * warp(), end = smaller(length, (share.part + 1) * part_length);
  Reader reader{args, share, first, end};
  reader.look_up();
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) reader.start_copying(ring[stage]);
  wait_for_copies<STAGES>();
  __syncthreads();  // The queries are whole.

  Softmax softmax;
  int stage = 0;
  for (i64 start = first; start < end; start += 16 * WARPS, stage = (stage + 1) % STAGES) {
    wait_for_copies<STAGES - 1>();
    __syncwarp();
    softmax.add(shared.queries, ring[stage].keys, ring[stage].values, smaller<i64>(end - start, 16), args.log2_scale);
    __syncwarp();
    reader.start_copying(ring[stage]);
  }
  softmax.finish(shared.warps[warp()].summary);
  __syncthreads();
  merge_warps(args, share, shared);
}
