// Flash attention over a paged KV cache for Hopper: ragged prefill, and decoding with wide or latent (MLA) heads.
//
// The kernel is persistent and warp-specialized. Its blocks take tasks from the list that schedule_attention.cu wrote.
// A producer warpgroup loads the queries, keys and values, and converts any 8-bit ones. The consumers run wgmma.
#include "attention/hopper/consumers.cuh"
#include "attention/hopper/producer.cuh"

__device__ __forceinline__ void consume(SharedStorage& shared, const Arguments& args, int warp) {
  auto run = [&](auto attend) { for_each_task(shared, [](auto) {}, attend); };
  if constexpr (WIDE) {
    WideConsumer consumer(shared, args, warp % 4);
    if (warp < 4)
      run([&](const Task& task) { consumer.run_first_half(task); });
    else
      run([&](const Task& task) { consumer.run_second_half(task); });
  } else {
    RowConsumer consumer(shared, args, warp);
    run([&](const Task& task) { consumer.run(task); });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    flash_attention(const __grid_constant__ TensorMap keys, const __grid_constant__ TensorMap values,
                    const __grid_constant__ Arguments args) {
  SharedStorage& shared = shared_storage<SharedStorage>();
  const int warp = uniform_warp_id(), consumer = warp - PRODUCER_THREADS / 32;
  if (warp == 0) {
    if (BOX_ROWS > 0 && elect_one_sync()) prefetch_descriptors(keys, values);
    shared.init();
  }
  fence_barrier_init_and_sync();
  pdl_wait();
  if (consumer < 0) {
    warpgroup_reg_dealloc<CONSUMERS, PRODUCER_REGISTERS>();
    Producer(shared, keys, values, args).run();
  } else {
    warpgroup_reg_alloc<CONSUMERS, PRODUCER_REGISTERS>();
    consume(shared, args, consumer);
  }
}
