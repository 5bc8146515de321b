// Joins the parts of a split sequence, in a fixed order: a block for each head, a thread for each of its columns.
#include "convert.cuh"
#include "memory.cuh"

struct Arguments {
  const float *means, *log_weights;  // See `Splits` in infiniops/planning.py.
  T* out;
  i64 parts;
};

extern "C" __global__ void __launch_bounds__(THREADS) merge_parts(const Arguments args) {
  wait_for_previous_kernel();
  const int parts = args.parts;
  const float* part_weights = args.log_weights + i64(blockIdx.x) * parts;
  const float* part_means = args.means + i64(blockIdx.x) * parts * THREADS + threadIdx.x;

  // Everything is loaded before anything is used: the kernel's time is that of one trip to L2.
  float log_weights[MOST_PARTS], means[MOST_PARTS];
#pragma unroll
  for (int part = 0; part < MOST_PARTS; ++part) {
    log_weights[part] = part < parts ? part_weights[part] : -__int_as_float(0x7f800000);
    means[part] = part < parts ? part_means[part * THREADS] : 0;
  }
  float maximum = -3e38f, total = 0, sum = 0;  // Finite, in case that no part has a key.
#pragma unroll
  for (int part = 0; part < MOST_PARTS; ++part) maximum = fmaxf(maximum, log_weights[part]);
#pragma unroll
  for (int part = 0; part < MOST_PARTS; ++part) {
    const float weight = exp2f(log_weights[part] - maximum);
    total += weight;
    sum += weight * means[part];
  }
  args.out[i64(blockIdx.x) * THREADS + threadIdx.x] = from_float<T>(total == 0 ? 0 : sum / total);
}
