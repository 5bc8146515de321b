// Fused residual add and RMSNorm, with a block for each token. Each thread keeps its first vector of columns in
// registers, and reads any others twice.
//
// In decoding, this kernel's time is the latency of its instructions. So a row that takes ONE_PASS has no loops, and
// 16-bit numbers are converted in pairs.
#include "common/warp.cuh"
#include "ptx/convert.cuh"
#include "ptx/pdl.cuh"

struct Arguments {
  View<const T, 2> residual, addend;
  View<const Weight, 1> weight;
  T *normed, *total;
  i64 k;
  double eps;
};

// These are VEC_SIZE adjacent columns of the type U.
template <class U> struct Columns {
  static constexpr bool PAIRED = sizeof(U) == 2 && VEC_SIZE > 1;
  Vector<Select<PAIRED, Pack<U>, U>, PAIRED ? VEC_SIZE / 2 : VEC_SIZE> vector;

  __device__ static Columns load(const U* from) { return *reinterpret_cast<const Columns*>(from); }
  __device__ void store(U* to) const { *reinterpret_cast<Columns*>(to) = *this; }

  __device__ float operator[](int i) const {
    if constexpr (PAIRED)
      return unpack<U>(vector.at[i / 2].bits, i % 2);
    else
      return to_float(vector.at[i]);
  }

  template <class ValueAt> __device__ static Columns rounded(ValueAt value) {
    Columns x;
#pragma unroll
    for (int i = 0; i < VEC_SIZE; i += 1 + PAIRED)
      if constexpr (PAIRED)
        x.vector.at[i / 2] = pack<U>(value(i), value(i + 1));
      else
        x.vector.at[i] = from_float<U>(value(i));
    return x;
  }
};

// These are the addresses of one vector of columns in each operand.
struct Addresses {
  const T *residual, *addend;
  const Weight* weight;
  T *normed, *total;

  __device__ Addresses(const Arguments& args, i64 column)
      : residual(&args.residual.at(blockIdx.x, column)), addend(&args.addend.at(blockIdx.x, column)),
        weight(&args.weight.at(column)), normed(args.normed + blockIdx.x * args.k + column),
        total(args.total + blockIdx.x * args.k + column) {}

  __device__ Columns<T> add() const {
    const auto x = Columns<T>::load(residual), y = ADDS ? Columns<T>::load(addend) : x;
    return ADDS ? Columns<T>::rounded([&](int i) { return x[i] + y[i]; }) : x;
  }

  // Returns the sum of the squares.
  __device__ float store_total(const Columns<T>& x) const {
    if (ADDS) x.store(total);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < VEC_SIZE; ++i) squares += x[i] * x[i];
    return squares;
  }

  __device__ void store_normed(const Columns<T>& x, const Columns<Weight>& weights, float inv_rms) const {
    Columns<T>::rounded([&](int i) { return x[i] * inv_rms * weights[i]; }).store(normed);
  }
};

// Every thread reads every warp's sum, which is quicker than a second round of shuffles.
__device__ float block_reduce_sum(float value) {
  __shared__ alignas(16) float warps[THREADS / 32];
  value = warp_reduce_sum(value);
  if (lane_id() == 0) warps[warp_id()] = value;
  __syncthreads();
  float sums[4] = {};
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; ++warp) sums[warp % 4] += warps[warp];
  return sums[0] + sums[1] + (sums[2] + sums[3]);
}

extern "C" __global__ void __launch_bounds__(THREADS) add_rms_norm(const __grid_constant__ Arguments args) {
  constexpr int PASS = THREADS * VEC_SIZE;
  const i64 column = threadIdx.x * VEC_SIZE;
  const bool inside = column < args.k;
  const Addresses first(args, column);
  if (inside) prefetch_l2(first.weight);
  pdl_wait();

  const auto weights = inside ? Columns<Weight>::load(first.weight) : Columns<Weight>{};
  const auto total = inside ? first.add() : Columns<T>{};
  float squares = inside ? first.store_total(total) : 0;
  for (i64 next = column + PASS; !ONE_PASS && next < args.k; next += PASS) {
    const Addresses at(args, next);
    squares += at.store_total(at.add());
  }
  const float inv_rms = rsqrtf(block_reduce_sum(squares) / args.k + float(args.eps));

  if (inside) first.store_normed(total, weights, inv_rms);
  for (i64 next = column + PASS; !ONE_PASS && next < args.k; next += PASS) {
    const Addresses at(args, next);
    at.store_normed(at.add(), Columns<Weight>::load(at.weight), inv_rms);
  }
}
