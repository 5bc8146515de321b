// The GEMV (gemv.cuh) for `w4a16` weights in the layout of fragment_layout.py, on the int8 tensor cores.
//
// Decoding a word of codes to bf16 takes 11 instructions, which would leave no time to catch up after a stall. Here it
// takes one, because the tokens are converted instead. Each 256 columns become 22-bit integers with one power of two
// (block floating point), and each integer is cut into three signed bytes. A token's three digits are three columns of
// the mma, which has 8 whatever the batch. A group's sums are exact, and its zero point comes off them afterwards.
#include "gemv/fragment_operands.cuh"
#include "ptx/ldmatrix.cuh"

constexpr int WARP_GROUPS = WARP_K / K_PER_SCALE;
static_assert(TOKENS <= 2);

// Column 4 t + d of an mma is digit d of token t. So of a quad's lanes, the even ones accumulate the two low digits
// of a token, and the odd ones its high digit. A `DigitGroup` describes K_PER_SCALE columns for one such lane.
struct alignas(8) DigitGroup {
  int sum;
  float unit;
};

class TokenDigits {
 public:
  // The padding puts the rows in different banks.
  alignas(16) Int8 digits[TOKENS][3][K + 16];
  DigitGroup groups[K / K_PER_SCALE][2 * TOKENS];

  __device__ float scale(int) const { return 1; }

  __device__ void store(const TokenRow& row, const ScaleRule&) {
#pragma unroll
    for (int v = 0; v < row.VECTORS; ++v) store(row.at[v], row.token(), row.column(v), row.inside(v));
  }

 private:
  __device__ void store(const Columns& x, int token, u32 column, bool inside) {
    // Times `factor` the warp's values are below 2^21. An infinity or a NaN makes the `unit` NaN.
    const u32 exponent = maximum(warp_reduce_max<32>(x.amax()) >> 23, 21u);
    const float factor = __uint_as_float((274 - exponent) << 23);
    const float unit = __uint_as_float(exponent == 255 ? NAN_BITS : (exponent - 20) << 23);

    // A word of codes has columns c, c + 8, c + 1 and c + 9, so two lanes exchange half of their columns.
    const bool odd = lane_id() % 2;
    u32 planes[3][2];
    int low = 0, high = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 other = __shfl_xor_sync(FULL_MASK, odd ? x.words[i] : x.words[i + 2], 1);
      const u32 left = odd ? other : x.words[i], right = odd ? x.words[i + 2] : other;
      // The magic number leaves the digits in the three low bytes, with 128, 128 and 64 added to them.
      const auto fixed = [&](u32 two, int at) { return __float_as_uint(fmaf(unpack<In>(two, at), factor, 0xc08080)); };
      const u32 a = fixed(left, 0), b = fixed(right, 0), c = fixed(left, 1), d = fixed(right, 1);
      const u32 ab = __byte_perm(a, b, 0x5140), cd = __byte_perm(c, d, 0x5140);
      planes[0][i] = __byte_perm(ab, cd, 0x5410) ^ 0x80808080;
      planes[1][i] = __byte_perm(ab, cd, 0x7632) ^ 0x80808080;
      planes[2][i] = (__byte_perm(__byte_perm(a, b, 0x62), __byte_perm(c, d, 0x62), 0x5410) + 0x40404040) ^ 0x80808080;
      low = add_bytes(planes[0][i], low) + 256 * add_bytes(planes[1][i], 0);
      high = add_bytes(planes[2][i], high);
    }

    int sum = (odd ? high : low) + __shfl_xor_sync(FULL_MASK, odd ? low : high, 1);
#pragma unroll
    for (int distance = 2; distance < K_PER_SCALE / 8; distance *= 2) sum += __shfl_xor_sync(FULL_MASK, sum, distance);
    if (!inside) return;
#pragma unroll
    for (int d = 0; d < 3; ++d) *reinterpret_cast<uint2*>(&digits[token][d][column]) = {planes[d][0], planes[d][1]};
    if (column % K_PER_SCALE < 16) groups[column / K_PER_SCALE][2 * token + odd] = {sum, odd ? 65536 * unit : unit};
  }

  __device__ static int add_bytes(u32 bytes, int sum) {
    asm("dp4a.s32.s32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(bytes));
    return sum;
  }
};

struct Int4Operands : FragmentOperands<Int4Format> {
  using Tokens = TokenDigits;

  struct TokenFragments {
    u32 b[WARP_K / 16];
    DigitGroup groups[WARP_GROUPS];

    // The fourth column of a token repeats its high digit, and is ignored.
    __device__ void load(const TokenDigits& tokens, u32 k) {
      const Int8* row = tokens.digits[quad_id() % TOKENS][minimum(lane_in_quad(), 2)] + lane_id() / 8 * 16 + k;
#pragma unroll
      for (int i = 0; i < WARP_K / 16; i += 4) ldmatrix_x4<false>(b[i], b[i + 1], b[i + 2], b[i + 3], row + 16 * i);
#pragma unroll
      for (int g = 0; g < WARP_GROUPS; ++g) groups[g] = tokens.groups[k / K_PER_SCALE + g][lane_id() % (2 * TOKENS)];
    }
  };

  struct Accumulators {
    float upper, lower;  // These are rows `quad_id` and `quad_id + 8`, the second times 16.

    __device__ void multiply(const Stage& stage, const TokenFragments& tokens, u32 stage_start, u32 offset) {
      constexpr int MMA_K = minimum(K_PER_SCALE, 32);  // Groups of 16 leave half of each mma empty.
      const int second_digit = lane_id() % 2 ? 0 : 256;
      int sums[4] = {};
#pragma unroll
      for (int k = 0; k < WARP_K; k += MMA_K) {
        const uint4 four = stage.words[0][offset / 64 + k / 64][lane_id()];
        const u32 words[] = {four.x, four.y, four.z, four.w}, step = k / 16;
        mma(sums, words[step % 4], MMA_K == 32 ? words[step % 4 | 1] : 0, tokens.b[step], tokens.b[step | 1]);
        if ((k + MMA_K) % K_PER_SCALE) continue;

        const auto [scales, zeros] = stage.group(0, stage_start, offset + k);
        const auto [sum, unit] = tokens.groups[k / K_PER_SCALE];
        const int low_nibbles = sums[0] + second_digit * sums[1];
        const int high_nibbles = sums[2] + second_digit * sums[3] - low_nibbles;
        upper += (low_nibbles - int(zeros[0]) * sum) * (to_float(scales[0]) * unit);
        lower += (high_nibbles - int(zeros[1]) * 16 * sum) * (to_float(scales[1]) * unit);
        sums[0] = sums[1] = sums[2] = sums[3] = 0;
      }
    }

    __device__ void store(float (&to)[TOKENS][16]) const {
      const bool odd = lane_id() % 2;
      const float other = __shfl_xor_sync(FULL_MASK, odd ? upper : lower, 1);
      const int token = lane_in_quad() / 2;
      if (token < TOKENS) to[token][quad_id() + 8 * odd] = odd ? (lower + other) / 16 : upper + other;
    }

    // A byte has a code of the upper row in its low nibble, and one of the lower row in its high nibble. The lower row
    // multiplies whole bytes, and so needs no mask: the upper row's sums are subtracted from its own.
    __device__ static void mma(int (&acc)[4], u32 first, u32 second, u32 b0, u32 b1) {
      asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
          "{%0, %1, %2, %3};" : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
          : "r"(first & 0x0f0f0f0f), "r"(first), "r"(second & 0x0f0f0f0f), "r"(second), "r"(b0), "r"(b1));
    }
  };
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    int4_gemv(const __grid_constant__ GemvArguments<Int4Operands> args) {
  Gemv<Int4Operands>(args).run();
}
