// Number formats and tensor views. The kernels include no CUDA header, so NVRTC alone builds them.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

using Int8 = signed char;
struct Fp8 { u8 bits; };
struct Half { u16 bits; };
struct BFloat { u16 bits; };

// A lane's share of an 8-row tensor-core matrix: 4 neighbouring 8-bit elements, or 2 wider ones.
template <class T> struct Pack { u32 bits; };
template <> struct alignas(8) Pack<float> { float x, y; };

template <class T> constexpr bool IS_FP16 = false;
template <> constexpr bool IS_FP16<Half> = true;
template <class T> constexpr bool IS_INT8 = false;
template <> constexpr bool IS_INT8<Int8> = true;

// N neighbouring columns, moved as one. Where a row is strided or misaligned, N is 1.
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Run {
  T at[N];

  __device__ static Run load(const T* row, i64 stride, i64 column) {
    return *reinterpret_cast<const Run*>(row + column * (N > 1 ? 1 : stride));
  }

  __device__ void store(T* to) const { *reinterpret_cast<Run*>(to) = *this; }
};

// As the launcher passes a tensor. Strides count elements; `data` is null for an absent one.
template <class T, int RANK> struct View {
  T* data;
  i64 stride[RANK];

  template <class... Index> __device__ T& at(Index... index) const {
    static_assert(sizeof...(Index) == RANK);
    i64 offset = 0;
    int dimension = 0;
    ((offset += i64(index) * stride[dimension++]), ...);
    return data[offset];
  }

  // One matrix of a stack.
  __device__ View<T, 2> slice(i64 index) const { return {data + index * stride[0], {stride[1], stride[2]}}; }
};

template <class T> __device__ constexpr T smaller(T a, T b) { return a < b ? a : b; }
template <class T> __device__ constexpr T larger(T a, T b) { return a > b ? a : b; }
template <class T> __device__ constexpr T clamp(T x, T low, T high) { return smaller(larger(x, low), high); }
template <class T> __device__ constexpr T ceil_div(T size, T part) { return (size + part - 1) / part; }

constexpr u32 WHOLE_WARP = 0xffffffffu;

// In a tensor-core matrix, four lanes share a row: lane (quad, member) holds Pack number `member` of row `quad`.
__device__ inline u32 lane() { return threadIdx.x % 32; }
__device__ inline u32 warp() { return threadIdx.x / 32; }
__device__ inline int quad() { return lane() / 4; }
__device__ inline int member() { return lane() % 4; }

// In every lane.
template <class T> __device__ T sum_of_warp(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  return value;
}
template <> __device__ inline u32 sum_of_warp(u32 value) { return __reduce_add_sync(WHOLE_WARP, value); }

// Of this lane's value and all lower lanes'.
template <class T> __device__ T running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(WHOLE_WARP, value, distance);
    value += lane() >= distance ? below : 0;
  }
  return value;
}
