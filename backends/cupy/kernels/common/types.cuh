// Number formats, vectorized access and strided tensor views. The kernels include no CUDA header, so NVRTC alone builds
// them. Every kernel is compiled as this file, then the launcher's settings (constants and types), then its .cu file.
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

// A Pack is one lane's part of an 8-row tensor-core matrix: 4 adjacent 8-bit elements, or 2 wider ones.
template <class T> struct Pack { u32 bits; };
template <> struct alignas(8) Pack<float> { float x, y; };

template <class A, class B> constexpr bool IS_SAME = false;
template <class T> constexpr bool IS_SAME<T, T> = true;
template <class T> constexpr bool IS_FP16 = IS_SAME<T, Half>;
template <class T> constexpr bool IS_INT8 = IS_SAME<T, Int8>;

template <bool FIRST, class A, class B> struct Selection { using Type = A; };
template <class A, class B> struct Selection<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Select = typename Selection<FIRST, A, B>::Type;

// A Vector is N adjacent columns that move in one vectorized access. N is 1 where a row is strided or misaligned.
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  T at[N];

  __device__ static Vector load(const T* row, i64 stride, i64 column) {
    return *reinterpret_cast<const Vector*>(row + column * (N > 1 ? 1 : stride));
  }

  __device__ void store(T* to) const { *reinterpret_cast<Vector*>(to) = *this; }
};

// A View is a tensor as the launcher passes it. Strides count elements, and `data` is null for an absent tensor.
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

  // Returns one matrix of a batch of matrices.
  __device__ View<T, 2> slice(i64 index) const { return {data + index * stride[0], {stride[1], stride[2]}}; }
};

template <class T> __device__ constexpr T minimum(T a, T b) { return a < b ? a : b; }
template <class T> __device__ constexpr T maximum(T a, T b) { return a > b ? a : b; }
template <class T> __device__ constexpr T clamp(T x, T low, T high) { return minimum(maximum(x, low), high); }
template <class T> __device__ constexpr T ceil_div(T size, T part) { return (size + part - 1) / part; }
