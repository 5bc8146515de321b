// Two ways for linear_w4.cu to get a stage's tokens in the order of the weight's columns.
#pragma once
#include "gemm/multistage.cuh"

struct TokenViews {
  View<const In, 2> values;
  const float* scales;  // For int8.
  View<const u32, 2> order;
};

using TokenFeed = Feed<In, TOKENS, STAGE_K, TOKEN_COPY_BYTES, THREADS>;

// They are in that order already.
struct StreamedTokens {
  using Stage = TokenFeed::Target;
  struct Resident {};

  TokenFeed feed;

  __device__ StreamedTokens(const TokenViews& tokens, const Share& share, Resident&)
      : feed(tokens.values, share.first_token, share.tokens, share.last_k) {}

  __device__ void prefetch(int) const {}
  __device__ void begin() const {}
  __device__ void fill(Stage& stage, int k) const { feed.fill(stage, k); }
  __device__ const Stage& tile(Stage& stage, int, int) const { return stage; }
};

// For act-order with very few tokens, where a gathering kernel would cost a quarter of the time. The tokens, of
// INPUT_COLUMNS each, stay in shared memory, and the order streams with the weights. Each warp picks its own columns.
struct GatheredTokens {
  using OrderFeed = Feed<u32, 1, STAGE_K, 16, THREADS>;
  struct Stage {
    OrderFeed::Target order;
    TokenFeed::Target picked;
  };
  struct alignas(16) Resident {
    In at[TOKENS][larger(INPUT_COLUMNS, 1)];
  };

  OrderFeed feed;
  View<const In, 2> values;
  Resident& resident;
  int tokens, last_k;

  __device__ GatheredTokens(const TokenViews& views, const Share& share, Resident& resident)
      : feed(views.order, 0, 1, share.last_k), values(views.values), resident(resident),
        tokens(share.first_k < share.last_k ? share.tokens : 0), last_k(share.last_k) {}

  __device__ void prefetch(int k) const { feed.prefetch_first(k); }

  // These copies join the first stage's.
  __device__ void begin() const {
    constexpr int RUN = 16 / sizeof(In);
    for (int token = 0; token < tokens; ++token)
      for (int column = threadIdx.x * RUN; column < INPUT_COLUMNS; column += THREADS * RUN)
        copy_async<16>(&resident.at[token][column], &values.at(token, 0) + column, true);
  }

  __device__ void fill(Stage& stage, int k) const { feed.fill(stage.order, k); }

  __device__ const TokenFeed::Target& tile(Stage& stage, int stage_start, int offset) const {
    static_assert(INPUT_COLUMNS == 0 || ROW_WARPS == 1, "no other warp may pick the same columns");
    struct alignas(smaller<int>(4 * sizeof(In), 16)) Four {
      In at[4];
    };
    const int column = offset + 4 * lane();
    const uint4 order = stage.order.at<uint4>(stage.order.place(0, column));
    const u32 sources[] = {order.x, order.y, order.z, order.w};
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
      Four four = {};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (sources[i] < INPUT_COLUMNS && stage_start + column < last_k) four.at[i] = resident.at[token][sources[i]];
      *reinterpret_cast<Four*>(stage.picked.bytes + stage.picked.place(token, column)) = four;
    }
    __syncwarp();
    return stage.picked;
  }
};
